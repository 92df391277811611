"""Print what `dlexp watch` and `dlexp explain` found out about a script."""

from dlexp.display.console import Screen
from dlexp.display.tables import gain, number, percent, table
from dlexp.results.schema import Result, Verdict
from dlexp.results.script import Cost, ScriptLoader

_ROWS, _EPOCHS = 8, 5
_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "pin_memory")


def show(result: Result, screen: Screen) -> None:
    for loader in result.loaders:
        _loader(loader, screen)
    if sentences := verdict(result):
        screen.say()
    for sentence in sentences:
        screen.say(sentence, "bold")
    screen.remarks([result])
    screen.where_saved(result)


def verdict(result: Result) -> list[str]:
    """Return the sentences with which the console ends and the report opens."""
    sentences = []
    if main := next((loader for loader in result.loaders if loader.main), None):
        if main.wait_share is not None:
            sentences.append(f"The loop waited for data {percent(main.wait_share)} of the time.")
        sentences.append(answer(main))
        if result.verdict:
            sentences += _of_explain(result.verdict, main)
    return [*sentences, f"dlexp: {result.error}"] if result.error else sentences


def answer(loader: ScriptLoader) -> str:
    """Return why the loop waits for this loader, or that it does not."""
    if loader.wait_share is None:
        return f"{loader.batches} batch(es) are too few to judge."
    return " ".join(cause.text for cause in loader.causes) or "Input is not the problem."


def heading(loader: ScriptLoader) -> str:
    settings = ", ".join(
        f"{k}={loader.settings[k]}" for k in _SETTINGS if loader.settings[k] is not None
    )
    return f"{loader.role or 'loader'} at {loader.where}: {loader.settings['dataset']}, {settings}"


def costliest(loader: ScriptLoader) -> list[Cost]:
    """Return the costs that are worth a row in the table."""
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
    if not loader.main:  # the main loader's answer is part of the verdict
        screen.say(answer(loader), "bold")


def _of_explain(found: Verdict, loader: ScriptLoader) -> list[str]:
    sentences = [
        f"An epoch runs at {number(found.samples_per_s)} samples/s, and the step alone could "
        f"take {number(found.ceilings['step'])}."
    ]
    if found.bottleneck == "step":
        return [*sentences, "Bottleneck: step. Input is not the problem."]
    sentences.append(f"Bottleneck: {found.bottleneck}")
    if not found.suggestions:
        sentences.append("No setting that was tried gains 10%. The work named above must shrink.")
    for idea in found.suggestions:
        sentences.append(f"At {loader.where}, use {' and '.join(idea.overrides)}   {gain(idea)}")
    if any("persistent_workers=True" in idea.overrides for idea in found.suggestions):
        sentences.append(
            "Persistent workers gain from the second epoch on. They do not see what the script "
            "changes in its Dataset between epochs."
        )
    return sentences
