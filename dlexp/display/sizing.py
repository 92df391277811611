"""The tables and sentences of `dlexp size`, for the console and the report."""

from typing import TYPE_CHECKING

from dlexp.contracts.device import UNLIKE
from dlexp.display.tables import UNKNOWN, number, table
from dlexp.results.schema import Result
from dlexp.results.sizing import Hardware, Range, Sizing

if TYPE_CHECKING:
    from dlexp.display.console import Screen

_CAUSES = {
    "bandwidth": "its bandwidth",
    "requests": "its requests a second",
    "latency": "too few reads at once to hide the store's latency",
    "workers": "too few workers that can compute at once",
}
_ROWS = {
    "samples/s": ("samples_per_s", 1),
    "cores": ("cores", 1),
    "memory, GB": ("memory_bytes", 1e-9),
    "storage, MB/s": ("bytes_per_s", 1e-6),
    "requests/s": ("requests_per_s", 1),
    "reads in flight": ("reads_in_flight", 1),
}
FOOTNOTE = (
    "* is extrapolated: no trial ran that fast. It assumes that a sample costs the same there."
)


def cell(found: Range | None, scale: float = 1) -> str:
    """Return an estimate with its range, and with a star if it is extrapolated."""
    if found is None:
        return UNKNOWN
    ends = f" ({number(found.low, scale)} to {number(found.high, scale)})"
    return number(found.value, scale) + ends * (found.low < found.high) + "*" * found.extrapolated


def choices(sizing: Sizing) -> dict[str, Hardware]:
    """Return the needs under the user's settings and under the best ones, by title."""
    best = {f"With {' '.join(sizing.best.overrides)}": sizing.best} if sizing.best else {}
    return {"With your settings": sizing, **best}


def headers(sizing: Sizing) -> tuple[str, ...]:
    return (
        "one accelerator",
        f"a node of {sizing.accelerators_per_node}",
        f"all {sizing.accelerators}",
    )


def rows(found: Hardware) -> list[tuple[str, ...]]:
    scopes = found.per_accelerator, found.per_node, found
    return [
        (title, *(cell(getattr(scope, name), scale) for scope in scopes))
        for title, (name, scale) in _ROWS.items()
    ]


def capacity(found: Hardware, sizing: Sizing) -> str:
    """Return what each resource is enough for, and what a node would deliver."""
    each = [
        f"{name} {'at least ' * (name in found.at_least)}{number(count)}"
        for name, count in found.feeds.items()
    ]
    each += [f"{name} unknown" for name in found.unmeasured]
    node = f"{sizing.cores_per_node} core(s)"
    if sizing.memory_bytes_per_node:
        node += f" and {number(sizing.memory_bytes_per_node, 1e-9)} GB"
    text = (
        f"Accelerators that each is enough for: {', '.join(each)}. Cores and memory are those of "
        f"one node, with {node}."
    )
    if found.node_samples_per_s is None:
        return text
    share = found.node_samples_per_s / found.per_node.samples_per_s.value
    return (
        f"{text} If its store keeps up, that node would give {number(found.node_samples_per_s)} "
        f"samples/s, {share:.0%} of its accelerators' demand."
    )


def verdict(sizing: Sizing) -> list[str]:
    """Return the sentences that conclude `size`."""
    sentences = [_needs(sizing), *_sample_sizes(sizing), _limit(sizing)]
    if best := sizing.best:
        cores = f" they need {number(best.cores.value)} cores" if best.cores else " they do better"
        sentences.append(f"With {' '.join(best.overrides)}{cores}. {_limit(best)}")
    return sentences


def _needs(sizing: Sizing) -> str:
    needs = [f"{number(sizing.cores.value)} cores"] if sizing.cores else []
    needs += [f"{number(sizing.bytes_per_s.value, 1e-6)} MB/s"] if sizing.bytes_per_s else []
    text = (
        f"{sizing.accelerators} accelerator(s) take {number(sizing.samples_per_s.value)} samples/s"
    )
    return f"{text}, for which they need about {' and '.join(needs)}." if needs else f"{text}."


def _sample_sizes(sizing: Sizing) -> list[str]:
    """Say which samples the figures hold for, where the step's preset has its own."""
    ours, theirs = sizing.sample_bytes, sizing.preset_sample_bytes
    if not theirs:
        return []
    unlike = ours is not None and not 1 / UNLIKE <= ours / theirs <= UNLIKE
    preset = f"the preset's samples of {number(theirs, 1e-6)} MB"
    if sizing.sized_by == "data":
        other = number(theirs * sizing.samples_per_s.value, 1e-6)
        own = f"That is for your samples of {number(ours, 1e-6)} MB"
        return [f"{own}; {preset} would need {other} MB/s."] if unlike else []
    if not unlike:
        return [f"The bandwidth is for {preset}."]
    return [
        f"That is for {preset}. The synthetic ones have {number(ours, 1e-6)} MB, so cores, memory "
        "and requests are unknown. To measure them, set dataset.path."
    ]


def _limit(found: Hardware) -> str:
    """Name the limit, the other resources that fall short, and those that may."""
    shares, name = found.shares, found.limit
    if name == "unknown":
        text = "What runs out first is unknown."
    elif name not in shares:  # an earlier release stored no shares
        text = f"First to run out here: {name}."
    elif shares[name] >= 1:
        text = f"Nothing runs out. Least to spare: {name}, with {shares[name]:.0%} of the need."
    else:
        cause = f" ({_CAUSES.get(found.cause, found.cause)})" if found.cause else ""
        text = f"First to run out here: {name}{cause}, with {shares[name]:.0%} of the need."
    for other, share in shares.items():
        if share < 1 and other in found.at_least:
            text += (
                f" The {other} is shown to give {share:.0%} of the need, and may give more: no "
                "trial exhausted it."
            )
        elif share < 1 and other != name:
            text += f" Also short: {other}, with {share:.0%}."
    if "storage" in found.unmeasured:
        text += " The storage was not measured, and may run out sooner."
    return text


def show(result: Result, screen: "Screen") -> None:
    sizing = result.sizing
    assert sizing is not None
    for title, found in choices(sizing).items():
        screen.say()
        screen.say(title, "bold")
        screen.show(table(("",), headers(sizing), rows(found)))
        screen.say(capacity(found, sizing))
    screen.say(FOOTNOTE)
    screen.verdict(result)
    screen.remarks([result])
    screen.where_saved(result)
