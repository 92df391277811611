"""Training states and manifests of a release give the batches that the release gave.

make_states.py stored them, running that release. Never make them again with later code: a failure
here means that users' checkpoints would be refused, or would resume with other batches.
"""

import json
import os
import runpy
import tarfile
from pathlib import Path

import pytest

import dlexp
from tests.release.digests import following
from tests.release.relocating import ROOT, relocated

RELEASE = Path(__file__).parent / "66ca9ff"
CASES = json.loads((RELEASE / "training.json").read_text())
WITH_MANIFEST = [name for name, case in CASES.items() if "manifest" in case]


def unpack(folder, keep_times):
    with tarfile.open(RELEASE / "training.tar.xz") as archive:
        for member in archive:
            data, path = archive.extractfile(member).read(), folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(relocated(data, ROOT, folder) if path.suffix == ".manifest" else data)
            if keep_times:
                os.utime(path, (member.mtime, member.mtime))
    return folder


@pytest.fixture(scope="module")
def copied_data(tmp_path_factory):
    """The same content in another folder and with other file times, as after a copy."""
    return unpack(tmp_path_factory.mktemp("copied"), keep_times=False)


@pytest.fixture(scope="module")
def untouched_data(tmp_path_factory):
    """The files with the times that they had when the manifests were made."""
    return unpack(tmp_path_factory.mktemp("untouched"), keep_times=True)


def opened(case, *more, **place):
    objects = {}
    if case["as_object"]:
        module = runpy.run_path("stored_dataset.py", run_name="stored_dataset")
        objects["dataset"] = module["Squares"](30)
    return dlexp.batches([*case["overrides"], *more], **objects, **place)


def check_states(case, *more):
    world = len(case["states"][0]["following"])
    for rank in range(world):
        with opened(case, *more, rank=rank, world_size=world) as batches:
            for saved in case["states"]:
                batches.load_state_dict(saved["state"])
                assert batches.epoch == saved["epoch"]
                assert following(batches, case["keys"]) == saved["following"][rank]


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_resumes_with_the_batches_of_the_release(name, copied_data, monkeypatch):
    monkeypatch.chdir(copied_data)
    monkeypatch.syspath_prepend(copied_data)  # for stored_dataset.py
    check_states(CASES[name])


@pytest.mark.parametrize("name", WITH_MANIFEST)
def test_a_stored_manifest_is_used_and_left_as_it_is(name, untouched_data, monkeypatch):
    monkeypatch.chdir(untouched_data)
    case = CASES[name]
    manifest = Path(case["manifest"])
    stored = manifest.read_bytes()
    check_states(case, f"dataset.manifest={manifest}")
    # A new listing would find this file, and so have another number of samples.
    (data_path,) = [word for word in case["overrides"] if word.startswith("dataset.path=")]
    files = sorted(path for path in Path(data_path.partition("=")[2]).rglob("*") if path.is_file())
    stem = files[0].name.partition(".")[0]
    added = {file.with_name(f"zz{file.name}"): file for file in files if file.name.startswith(stem)}
    for copy, original in added.items():
        copy.write_bytes(original.read_bytes())
    try:
        check_states(case, f"dataset.manifest={manifest}", "dataset.stale_manifest=keep")
    finally:
        for copy in added:
            copy.unlink()
    assert manifest.read_bytes() == stored


@pytest.mark.parametrize(
    ("name", "other", "reason"),
    [
        ("images", "seed=4", "seed"),
        ("shards", "dataset.path=packed", "state"),
        ("parquet", "sampler.window=9", "sampler.window"),
    ],
)
def test_a_stored_state_is_still_refused_where_it_does_not_fit(
    name, other, reason, copied_data, monkeypatch
):
    monkeypatch.chdir(copied_data)
    key = other.partition("=")[0]
    overrides = [word for word in CASES[name]["overrides"] if not word.startswith(f"{key}=")]
    with (
        dlexp.batches([*overrides, other]) as batches,
        pytest.raises(dlexp.UsageError, match=reason),
    ):
        batches.load_state_dict(CASES[name]["states"][0]["state"])
