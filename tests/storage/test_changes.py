"""A remote file that is replaced while it is read gives none of its new bytes, in any format."""

import gzip
import io
import json
import os
import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dlexp
from dlexp.contracts.versions import Versions, pack_stamps, stamp
from dlexp.index import Index
from dlexp.storage.posix import Folder
from tests.datasets.test_shards import tar
from tests.storage.stand_ins import Proxy
from tests.support import SMALL, experiment


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def picture(value):
    return saved(lambda file: Image.new("RGB", (8, 8), (value,) * 3).save(file, "bmp"))


def table(value):
    return saved(partial(pq.write_table, pa.table({"n": [value] * 4}), compression=None))


def lines(value):
    return (json.dumps({"n": value}) + "\n").encode() * 4


RECORDS = ["dataset=records"]
FORMATS = {
    "tokens": (
        ["dataset=tokens", "dataset.dtype=uint16", "dataset.seq_len=4", "sampler=shuffle"],
        "a.bin",
        lambda value: np.full(17, value, np.uint16).tobytes(),
    ),
    "images": (SMALL, "cat/a.bmp", picture),
    "shards": (["dataset=shards", *SMALL], "a.tar", lambda value: tar([("a.bmp", picture(value))])),
    "parquet": (["dataset=parquet"], "a.parquet", table),
    "files": (["dataset=files"], "a.txt", lines),
    "jsonl": (RECORDS, "a.jsonl", lines),
    "gzip": (RECORDS, "a.jsonl.gz", lambda value: gzip.compress(lines(value), 0, mtime=0)),
    "records in parquet": (RECORDS, "a.parquet", table),
    "records in tar": (RECORDS, "a.tar", lambda value: tar([("a.txt", lines(value))])),
    "records in a folder": (RECORDS, "a.txt", lines),
}


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["torch", "pipeline"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_on_minio(reach, monkeypatch, name, loader):
    monkeypatch.setattr("dlexp.input.rank.RankInput.check_unchanged", lambda self: None)
    (words, key, content), target = FORMATS[name], reach("s3-obstore")
    path = f"dlexp-test-{uuid.uuid4().hex[:8]}"
    folder = target.open(path)
    folder.write(key, content(7))
    assert len(content(7)) == len(content(9))
    with Proxy(experiment(*target.overrides, "dataset.path=.").storage.endpoint) as proxy:
        words = [*words, f"dataset.path={path}", f"storage.endpoint={proxy.url}"]
        words += [f"loader={loader}", f"loader.workers={int(loader == 'pipeline')}"]
        with dlexp.batches([*target.overrides, *words]) as batches:
            folder.write(key, content(7))  # the same bytes again are no change
            proxy.log.clear()
            assert list(batches)
            assert not [path for path, _ in proxy.log if "list-type" in path]
            folder.write(key, content(9))
            with pytest.raises(dlexp.SampleError, match=f"{key} has changed since it was listed"):
                next(iter(batches))


def test_over_plain_http(monkeypatch):
    """Python's server tells a file's time, and no ETag."""
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *given: None)
    Path("data").mkdir()
    Path("data/a.txt").write_text("old")
    os.utime("data/a.txt", (1e9, 1e9))
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/data"
        words = ["storage=fsspec", f"dataset.path={url}", *RECORDS, "loader.workers=0"]
        try:
            with dlexp.batches(words) as batches:
                assert [batch["txt"] for batch in batches] == [["old"]]
                Path("data/a.txt").write_text("new")
                with pytest.raises(dlexp.SampleError, match=r"a\.txt has changed"):
                    next(iter(batches))
        finally:
            server.shutdown()


class Asked(Folder):
    """Stands in for a server whose replies spell versions in another way than its listing."""

    def __init__(self, now):
        object.__setattr__(self, "path", "there")
        self.__dict__.update(now=now, asked=[])

    def versions(self, keys):
        self.asked.extend(keys)
        return self.now


def listed_whole(**versions):
    stamps = np.array([stamp(*pair) for pair in versions.items()], np.uint64)
    return Versions(index=Index(pack_stamps(stamps)))


def test_replies_that_are_spelled_otherwise_cost_one_request_for_each_version():
    store, versions = Asked({"a": "1"}), Versions({"a": "1"})
    for _ in range(3):
        versions.check_reply(store, "a", "one")
    store.now["a"] = "2"
    for _ in range(3):
        with pytest.raises(dlexp.SampleError, match="there/a has changed"):
            versions.check_reply(store, "a", "two")
    assert store.asked == ["a", "a"]


def test_and_for_whole_files_one_request_in_all():
    store, versions = Asked({"a": "1", "b": "1"}), listed_whole(a="1", b="1")
    for key in "ab":
        versions.check_reply(store, key, "one")
    assert store.asked == ["a"]


def test_each_of_many_stamps_finds_its_own_file():
    keys = [f"{n}.jpg" for n in range(500)]
    versions = listed_whole(**dict.fromkeys(keys, "1"))
    store = Asked(dict.fromkeys(keys, "2"))
    for key in keys:
        versions.check_reply(store, key, "1")
        with pytest.raises(dlexp.SampleError):
            versions.check_reply(store, key, "2")
    versions.check_reply(store, "never listed", "2")
    assert versions.count_unchanged(keys, ["1"] * 500) == 500
    assert versions.count_unchanged(keys, ["1"] * 300 + ["2"] + ["1"] * 199) == 300
