"""Rules for containers, the steps that only choose which other steps run."""

from collections.abc import Iterable
from typing import Any

from dlexp.transforms.draws import Draws, as_float32
from dlexp.transforms.steps.registry import chooses, happens

Steps = Iterable[Any]


@chooses("Compose")
def compose(step: Any, draws: Draws) -> Steps:
    steps: Steps = step.transforms
    return steps


@chooses("torch.Sequential", "_modules")
def sequential(step: Any, draws: Draws) -> Steps:
    return list(step)


@chooses("v1.RandomApply")
def random_apply_v1(step: Any, draws: Draws) -> Steps:
    return step.transforms if draws.rand() <= as_float32(step.p) else ()


@chooses("v2.RandomApply")
def random_apply_v2(step: Any, draws: Draws) -> Steps:
    return step.transforms if happens(step, draws) else ()


@chooses("v1.RandomChoice")
def random_choice_v1(step: Any, draws: Draws) -> Steps:
    steps: Steps = draws.python.choices(step.transforms, step.p)
    return steps


@chooses("v2.RandomChoice")
def random_choice_v2(step: Any, draws: Draws) -> Steps:
    return [step.transforms[draws.weighted(step.p)]]


@chooses("v1.RandomOrder")
def random_order_v1(step: Any, draws: Draws) -> Steps:
    draws.python.shuffle(steps := list(step.transforms))
    return steps


@chooses("v2.RandomOrder")
def random_order_v2(step: Any, draws: Draws) -> Steps:
    return [step.transforms[n] for n in draws.permutation(len(step.transforms))]


@chooses("timm.RandAugment", "ops")
def timm_rand_augment(step: Any, draws: Draws) -> Steps:
    chosen = draws.numpy_choice(len(step.ops), step.num_layers, step.choice_weights)
    return [step.ops[n] for n in chosen]


@chooses("timm.AutoAugment", "policy")
def timm_auto_augment(step: Any, draws: Draws) -> Steps:
    steps: Steps = draws.python.choice(step.policy)
    return steps
