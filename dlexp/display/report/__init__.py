"""Write a run, a study or a sweep as CSV, and as one HTML page that needs no network or scripts."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, TextIO

from dlexp.display import payoff, script, sizing
from dlexp.display.report import answer, charts, lines
from dlexp.display.tables import number, percent, ranked_cells
from dlexp.errors import UsageError
from dlexp.results.finding import SWEEP_FILE
from dlexp.results.payoff import stored_in
from dlexp.results.remarks import merged_remarks
from dlexp.results.schema import FILE_NAME, Result
from dlexp.results.statistics import Standing, judged, ranking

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
_FLOOR = ("utilization_low", "utilization_floor", "meets_floor")


def write(results: Sequence[Result], folder: Path, absent: Sequence[str] = ()) -> list[Path]:
    """Write report.html and report.csv, and return their paths.

    Args:
        results: The jobs that have a result.
        folder: Where the files go.
        absent: The names of the sweep's jobs that have not run.

    Example:
        page, table = write([dlexp.load(folder)], folder)
    """
    page = write_page(results, folder, absent)
    others = [Standing(None, False, result) for result in results if result.status != "ok"]
    rows = _rows([*ranking(results), *others], charts.swept(results))
    rows += [
        [{"job": name, "status": "not run"}.get(title) for title in rows[0]] for name in absent
    ]
    with _created(folder / TABLE) as file:
        csv.writer(file).writerows([map(_text, row) for row in rows])
    return [page, folder / TABLE]


def write_page(results: Sequence[Result], folder: Path, absent: Sequence[str] = ()) -> Path:
    """Write only report.html, with the arguments of `write`, and return its path."""
    from jinja2 import Environment

    places, first = ranking(results), results[0]
    ranked = [place.result for place in places]
    is_sweep = len(results) + len(absent) > 1 or _belongs_to_a_sweep(first, folder)
    study = stored_in(folder) if is_sweep and first.config.get("payoff") else None
    engine = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    engine.filters |= {"number": number, "percent": percent}
    page = engine.from_string(files(__name__).joinpath("page.html").read_text("utf-8")).render(
        title=folder.resolve().name if is_sweep else first.name,
        answer=answer.of_several(results, absent, study) if is_sweep else answer.of_one(first),
        payoff=payoff.rows(study) if study else [],
        facts=answer.facts(results),
        command=answer.command(results),
        single=None if is_sweep else first,
        rows=list(zip(ranked_cells(places), charts.bars(ranked), strict=True)) if is_sweep else [],
        timelines=[
            chart for r in (ranked if is_sweep else results) if (chart := lines.timeline(r))
        ],
        reads=charts.reads(ranked),
        cpu=charts.cpu(ranked),
        scaling=charts.scaling(ranked),
        ranks=charts.ranks(ranked),
        others=[result for result in results if result.status != "ok" and is_sweep],
        absent=absent,
        remarks=merged_remarks(ranked if is_sweep else results),
        charts=charts,
        script=script,
        sizing=sizing,
    )
    with _created(folder / PAGE) as file:
        file.write(page)
    return folder / PAGE


def _belongs_to_a_sweep(result: Result, folder: Path) -> bool:
    """Return whether `folder` is that of a sweep, and not the result's own."""
    is_own = Path(result.folder) == folder or (folder / FILE_NAME).exists()
    return (folder / SWEEP_FILE).exists() and not is_own


@contextmanager
def _created(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
    except OSError as error:
        raise UsageError(f"Cannot write the report into {path.parent}: {error.strerror}.") from None


def _rows(places: Sequence[Standing], swept: Sequence[str]) -> list[list[Any]]:
    """Return the rows of the CSV, the header first. `swept` has the keys that vary."""
    rows: list[list[Any]] = [["rank", "tied", "job", "status", *swept, *_FIGURES]]
    rows[0] += ["samples_per_s_low", "samples_per_s_high", "error", "against_next"]
    titles = list(dict.fromkeys(t for place in places for t in place.result.summary.figures))
    rows[0] += [*titles, *_MODALITIES, *_FLOOR]
    for place, tied, result, against_next in places:
        status = "skipped" if result.error_kind == "skipped" else result.status
        rows.append([place, tied, result.name, status, *map(charts.settings(result).get, swept)])
        rows[-1] += [getattr(result.summary, name) for name in _FIGURES]
        rows[-1] += [*(result.summary.samples_per_s_interval or (None, None)), result.error]
        rows[-1] += [against_next, *map(result.summary.figures.get, titles)]
        rows[-1] += [getattr(result.summary, name) for name in _MODALITIES]
        rows[-1] += [getattr(judged(result), name) for name in _FLOOR]
    return rows


def _text(cell: Any) -> Any:
    """Put a quote before text that a spreadsheet would take for a formula."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell
