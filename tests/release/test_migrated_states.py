"""States of 66ca9ff for data that is listed or shuffled differently today."""

import json
from pathlib import Path

import pytest

import dlexp

WORDS = ["dataset=records", "dataset.path=late.jsonl", "sampler=shuffle", "loader=pipeline"]
WORDS += ["loader.workers=0", "loader.batch_size=4"]
# 66ca9ff saved this after two batches, with sampler.window=10, and then gave the ids in FOLLOWING.
STATE = {
    "dlexp": """{"version": 1, "epoch": 0, "ended": false, "legs": [{"world": 1, "batch_size": 4,
    "tail": "keep", "drop_last": false, "steps": 2, "lost": []}], "data": {"dataset": "records",
    "the number of samples": 300, "the listing's fingerprint": "4f8c1d72a1d4ee5a08ea48abbdf695a6",
    "seed": 0}, "order": {"sampler": "shuffle", "sampler.window": 10, "sampler.elastic": false,
    "sampler.lanes": null, "the checksum of the epoch's order": 3095184789}}"""
}
FOLLOWING = [267, 266, 262, 256]


def write(note):
    rows = [{"n": n} | ({"note": note} if n > 250 else {}) for n in range(300)]
    Path("late.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("window", [10, "auto"])
def test_a_key_that_the_release_never_saw_and_another_window_do_not_stop_a_resume(window):
    write("late")
    with dlexp.batches([*WORDS, f"sampler.window={window}"]) as batches:
        batches.load_state_dict(STATE)
        batch = next(iter(batches))
    assert (batch["id"].tolist(), batch["note"]) == (FOLLOWING, ["late"] * 4)


def test_other_lines_are_refused_unless_the_user_vouches_for_them():
    write("other")
    with dlexp.batches(WORDS) as batches, pytest.raises(dlexp.UsageError, match="check_content"):
        batches.load_state_dict(STATE)
    with dlexp.batches(WORDS, check_content=False) as batches:
        batches.load_state_dict(STATE)
        assert next(iter(batches))["id"].tolist() == FOLLOWING
