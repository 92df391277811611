"""What `dlexp size` says, in the console and in the report."""

from dlexp.display.console import Screen
from dlexp.display.tables import UNKNOWN, number, table
from dlexp.results.schema import Result
from dlexp.results.sizing import Hardware, Range, Sizing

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
    if found is None:
        return UNKNOWN
    ends = f" ({number(found.low, scale)} to {number(found.high, scale)})"
    return number(found.value, scale) + ends * (found.low < found.high) + "*" * found.extrapolated


def choices(sizing: Sizing) -> dict[str, Hardware]:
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


def limit(found: Hardware, sizing: Sizing) -> str:
    each = ", ".join(f"{name} {number(count)}" for name, count in found.feeds.items())
    share = found.node_samples_per_s / found.per_node.samples_per_s.value
    return (
        f"First to run out here: {found.limit}. Accelerators that each is enough for: {each}. "
        f"A node with {sizing.cores_per_node} core(s) would give "
        f"{number(found.node_samples_per_s)} samples/s, {share:.0%} of its accelerators' demand."
    )


def answer(sizing: Sizing) -> str:
    needs = [f"{number(sizing.cores.value)} cores"] if sizing.cores else []
    needs += [f"{number(sizing.bytes_per_s.value, 1e-6)} MB/s"] if sizing.bytes_per_s else []
    text = (
        f"{sizing.accelerators} accelerator(s) take {number(sizing.samples_per_s.value)} samples/s"
    )
    text += f", for which they need about {' and '.join(needs)}." if needs else "."
    if sizing.best and sizing.best.cores:
        cores = number(sizing.best.cores.value)
        text += f" With {' '.join(sizing.best.overrides)} they need {cores} cores."
    return text


def show(result: Result, screen: Screen) -> None:
    sizing = result.sizing
    assert sizing is not None
    for title, found in choices(sizing).items():
        screen.say()
        screen.say(title, "bold")
        screen.show(table(("",), headers(sizing), rows(found)))
        screen.say(limit(found, sizing))
    screen.say(FOOTNOTE)
    screen.say(answer(sizing), "bold")
    screen.remarks([result])
    screen.where_saved(result)
