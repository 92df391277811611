import os

import pytest

import dlexp
from dlexp.contracts import Read
from dlexp.storage.posix import Folder, Posix
from tests.support import listed


def test_paths(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert Posix(root="/data").open("val/").where() == "/data/val"
    assert Posix(root="/data").open("/other").where() == "/other"
    assert Posix().open("~/val").where() == "/home/me/val"
    assert Posix().open("file:///val").where() == "/val"
    with pytest.raises(dlexp.UsageError, match="is a URL"):
        Posix().open("s3://bucket/val")


def test_odd_entries(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "broken.jpg").symlink_to("nowhere")
    assert listed(Folder(str(tmp_path))) == {"broken.jpg": 0}
    with pytest.raises(dlexp.SampleError, match=r"broken\.jpg"):
        Folder(str(tmp_path)).read(Read("broken.jpg", 0, 0))
    (tmp_path / "a").mkdir()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    with pytest.raises(dlexp.DlexpError, match="a/loop links to a folder that holds it"):
        listed(Folder(str(tmp_path)))


def test_short_reads_are_continued(tmp_path, monkeypatch):
    (tmp_path / "f").write_bytes(bytes(range(100)))
    pread, preadv = os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda fd, length, at: pread(fd, min(length, 7), at))
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][:7]], at))
    assert bytes(Folder(str(tmp_path)).read(Read("f", 10, 80))) == bytes(range(10, 90))
