"""A sweep as one HTML page that needs no network and runs no script, and as CSV."""

import csv
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from dlexp.display.report import charts
from dlexp.display.tables import number, ranked_cells
from dlexp.errors import UsageError
from dlexp.results.schema import Result
from dlexp.results.statistics import Standing, ranking

PAGE, TABLE = "report.html", "report.csv"
_FIGURES = (
    *("samples_per_s", "samples_per_s_stdev", "bytes_per_s", "first_batch_s", "utilization"),
    *(
        "cpu_s_per_sample",
        "peak_memory_bytes",
        "edges_per_s",
        "gather_bytes_per_s",
        "cache_hit_rate",
    ),
)


_MODALITIES = ("tokens_per_s", "audio_s_per_s", "frames_per_s", "padding_share")


def write(results: Sequence[Result], folder: Path, absent: Sequence[str] = ()) -> list[Path]:
    """`absent` names jobs that have not run."""
    from jinja2 import Environment

    places = ranking(results)
    ranked = [place.result for place in places]
    others = [result for result in results if result.status != "ok"]
    swept = charts.swept(results)
    engine = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    engine.filters["number"] = number
    page = engine.from_string(files(__name__).joinpath("page.html").read_text("utf-8")).render(
        title=folder.resolve().name,
        first=results[0],
        rows=list(zip(ranked_cells(places), charts.bars(ranked), strict=True)),
        settings=charts.by_setting(ranked, swept),
        heat=charts.heat_map(ranked, swept),
        stages=charts.stages(ranked),
        epochs=charts.epochs(ranked),
        others=others,
        absent=absent,
        remarks=charts.remarks(ranked),
    )
    try:
        (folder / PAGE).write_text(page, "utf-8", "backslashreplace")
        with (folder / TABLE).open(
            "w", encoding="utf-8", errors="backslashreplace", newline=""
        ) as file:
            everything = [*places, *(Standing(None, False, result) for result in others)]
            csv.writer(file).writerows([map(_text, row) for row in _rows(everything, swept)])
    except OSError as error:
        raise UsageError(f"Cannot write the report into {folder}: {error.strerror}.") from None
    return [folder / PAGE, folder / TABLE]


def _rows(places: Sequence[Standing], swept: Sequence[str]) -> list[list[Any]]:
    rows: list[list[Any]] = [["rank", "tied", "job", "status", *swept, *_FIGURES]]
    rows[0] += ["samples_per_s_low", "samples_per_s_high", "error", "against_next"]
    titles = list(dict.fromkeys(t for place in places for t in place.result.summary.figures))
    rows[0] += [*titles, *_MODALITIES]
    for place, tied, result, against_next in places:
        status = "skipped" if result.error_kind == "skipped" else result.status
        rows.append([place, tied, result.name, status, *map(charts.settings(result).get, swept)])
        rows[-1] += [getattr(result.summary, name) for name in _FIGURES]
        rows[-1] += [*(result.summary.samples_per_s_interval or (None, None)), result.error]
        rows[-1] += [against_next, *map(result.summary.figures.get, titles)]
        rows[-1] += [getattr(result.summary, name) for name in _MODALITIES]
    return rows


def _text(cell: Any) -> Any:
    """A spreadsheet would take some text for a formula."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell
