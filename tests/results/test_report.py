import csv
import os
from pathlib import Path

import pytest

from dlexp.cli import main
from tests.browser import chromium
from tests.results.test_results import made_up

SCRIPT = "<script>document.title='ran'</script>"


@pytest.fixture
def report():
    jobs = [(SCRIPT, 400, "a", 2), ("=cmd", 200, "a", 16), ("c", 100, "b", 2), ("d", 1, "b", 16)]
    for number, (name, speed, loader, workers) in enumerate(jobs):
        result = made_up(name, [speed], [speed * 1.02], [speed / 1.02])
        result.overrides = [f"loader=<i>{loader}", f"loader.workers={workers}"]
        result.folder = f"sweep/{number}"
        if name == "d":
            result.status, result.error = "failed", f"No images in {SCRIPT}"
        os.makedirs(result.folder)
        result.save()
    assert main(["report", "sweep"]) == 0
    return Path("sweep").absolute()


def test_the_csv_has_every_job_and_no_formula(report):
    rows = list(csv.DictReader((report / "report.csv").read_text().splitlines()))
    assert [(row["rank"], row["job"], row["loader.workers"]) for row in rows] == [
        *(("1", SCRIPT, "2"), ("2", "'=cmd", "16"), ("3", "c", "2"), ("", "d", "16"))
    ]
    assert float(rows[0]["samples_per_s_low"]) < 400 < float(rows[0]["samples_per_s_high"])


@pytest.mark.slow
def test_the_page_in_a_browser(report):
    with chromium() as browser:
        browser.get((report / "report.html").as_uri())
        every = browser.every
        assert browser.title == "dlexp: sweep" and not every("script, i, [src], [href]")
        assert f"Of those, {SCRIPT} is the fastest, with 400 samples" in every("#answer")[0].text
        assert "--multirun 'loader=<i>a,<i>b' loader.workers=2,16" in every("pre")[0].text
        assert [cell.text for cell in every("#ranking tbody th")] == [SCRIPT, "=cmd", "c"]
        widths = [bar.rect["width"] for bar in every("#ranking .bar")]
        assert [width / widths[0] for width in widths] == pytest.approx([1, 0.5, 0.25], abs=0.01)
        assert len(every("#ranking .error")) == 3
        assert [cell.text for cell in every("#scaling .n")] == ["400", "200"]
        assert every("#cpu [title^=decode]")
        assert SCRIPT in every("#failures li")[0].text
