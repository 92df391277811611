from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dlexp
from dlexp.storage import posix
from tests.support import (
    QUICK,
    SMALL,
    numbered_path,
    table_rows,
    whole_epoch,
    write_numbered,
    write_table,
)

WORDS = [*SMALL, "dataset.path=images", "dataset.manifest=m", "loader=pipeline"]


@pytest.fixture
def images():
    return write_numbered(Path("images"), 12)


@pytest.fixture
def listings(monkeypatch):
    calls, real = [], posix.Folder.list
    monkeypatch.setattr(posix.Folder, "list", lambda *given: calls.append(1) or real(*given))
    return calls


def test_one_start_lists_and_the_others_say_the_age(images, listings, caplog):
    with ThreadPoolExecutor(3) as starts:
        epochs = list(starts.map(lambda _: whole_epoch(*WORDS), range(3)))
    assert len(listings) == 1
    assert [epoch["label"].tolist() for epoch in epochs] == [[0] * 10 + [1] * 2] * 3
    assert caplog.text.count("made 0:00:0") == 2


def test_a_state_does_not_depend_on_the_manifest(images):
    with dlexp.batches(WORDS) as kept, dlexp.batches([*WORDS, "dataset.manifest=null"]) as listed:
        assert kept.state_dict() == listed.state_dict()
        assert kept.classes == listed.classes == ["class00", "class01"]


def test_a_run_uses_it(images):
    whole_epoch(*WORDS)
    write_numbered(images, 14)
    result = dlexp.run([*QUICK, *WORDS])
    assert result.epochs[0].samples == 12
    assert any("Files added since are left out" in note for note in result.notes)


@pytest.mark.parametrize(
    "change", [Path.unlink, lambda path: path.write_bytes(path.read_bytes() * 2)]
)
def test_a_file_that_no_longer_matches_is_an_error(images, change):
    whole_epoch(*WORDS)
    change(numbered_path(images, 5))
    with pytest.raises(dlexp.SampleError, match=r"005\.jpg"):
        whole_epoch(*WORDS)


def test_a_rewritten_table_is_refused_on_opening():
    write_table("t.parquet", 20, 10)
    assert len(table_rows("dataset.path=t.parquet", "dataset.manifest=m")) == 20
    write_table("t.parquet", 20, 10, first=100)
    with pytest.raises(dlexp.UsageError, match="has changed since the manifest"):
        table_rows("dataset.path=t.parquet", "dataset.manifest=m")


def test_that_of_other_data_is_refused(images, numbered):
    whole_epoch(*WORDS)
    with pytest.raises(dlexp.UsageError, match=r"was made with dataset\.path="):
        whole_epoch(*WORDS, f"dataset.path={numbered}")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-99],
        lambda data: data.replace(b"005.jpg", b"006.jpg"),
        lambda data: b"a,b\n" * 9,
    ],
)
def test_a_damaged_one_is_refused_and_kept(images, damage):
    whole_epoch(*WORDS)
    Path("m").write_bytes(damaged := damage(Path("m").read_bytes()))
    with pytest.raises(dlexp.UsageError, match=r"Cannot use dataset\.manifest"):
        whole_epoch(*WORDS)
    assert Path("m").read_bytes() == damaged


def test_it_is_never_written_into_the_data(images):
    before = sorted(images.rglob("*"))
    with pytest.raises(dlexp.UsageError):
        whole_epoch(*WORDS, "dataset.manifest=images/m")
    assert sorted(images.rglob("*")) == before
