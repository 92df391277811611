"""What `dlexp watch` and `dlexp explain` print of a script."""

from dlexp.display.console import Screen
from dlexp.display.tables import gain, number, percent, table
from dlexp.results.schema import Result, Verdict
from dlexp.results.script import Cost, ScriptLoader

_ROWS, _EPOCHS = 8, 5
_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "pin_memory")


def show(result: Result, screen: Screen) -> None:
    for loader in result.loaders:
        _loader(loader, screen)
    if result.verdict:
        _verdict(result.verdict, next(one for one in result.loaders if one.main), screen)
    if result.error:
        screen.say(f"dlexp: {result.error}", "red")
    screen.remarks([result])
    screen.where_saved(result)


def answer(loader: ScriptLoader) -> str:
    if loader.wait_share is None:
        return f"{loader.batches} batch(es) are too few to judge."
    return " ".join(cause.text for cause in loader.causes) or "Input is not the problem."


def heading(loader: ScriptLoader) -> str:
    settings = ", ".join(
        f"{k}={loader.settings[k]}" for k in _SETTINGS if loader.settings[k] is not None
    )
    return f"{loader.role or 'loader'} at {loader.where}: {loader.settings['dataset']}, {settings}"


def costliest(loader: ScriptLoader) -> list[Cost]:
    return [cost for cost in loader.costliest[:_ROWS] if cost.share >= 0.005]


def _loader(loader: ScriptLoader, screen: Screen) -> None:
    screen.say()
    screen.say(f"dlexp: {heading(loader)}", "bold")
    starts = ", ".join(map(number, loader.startup_s[:_EPOCHS]))
    more = f" and {len(loader.startup_s) - _EPOCHS} more" * (len(loader.startup_s) > _EPOCHS)
    if loader.wait_share is not None:
        screen.say(
            f"The loop waited {percent(loader.wait_share)} of the time, over {loader.batches:,} "
            f"batches. A step takes {number(loader.step_ms)} ms. "
            f"Epochs started in {starts} s{more}."
        )
    costs = [
        (cost.name, percent(cost.share), f"{cost.cpu_ms:.2f}", f"{cost.blocked_ms:.2f}")
        for cost in costliest(loader)
    ]
    if costs:
        screen.show(table(("time for a sample",), ("share", "CPU ms", "blocked ms"), costs))
    if len(loader.ranks) > 1:
        rows = [
            (str(rank.rank), percent(rank.wait_share), number(rank.step_ms), number(rank.fetch_ms))
            for rank in loader.ranks
        ]
        screen.show(table(("rank",), ("waited", "step ms", "ms to make a batch"), rows))
    screen.say(answer(loader), "bold")


def _verdict(verdict: Verdict, loader: ScriptLoader, screen: Screen) -> None:
    screen.say()
    screen.say(
        f"An epoch runs at {number(verdict.samples_per_s)} samples/s, and the step alone could "
        f"take {number(verdict.ceilings['step'])}."
    )
    if verdict.bottleneck == "step":
        screen.say("Bottleneck: step. Input is not the problem.", "bold")
        return
    screen.say(f"Bottleneck: {verdict.bottleneck}", "bold")
    if not verdict.suggestions:
        screen.say("No setting that was tried gains 10%. The work named above must shrink.")
    for idea in verdict.suggestions:
        screen.say(f"  At {loader.where}, use {' and '.join(idea.overrides)}   {gain(idea)}")
    if any("persistent_workers=True" in idea.overrides for idea in verdict.suggestions):
        screen.say(
            "Persistent workers gain from the second epoch on. They do not see what the script "
            "changes in its Dataset between epochs."
        )
