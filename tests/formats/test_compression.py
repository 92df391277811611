"""Compressed data arrives whole, or is called damaged. It never ends early in silence."""

import bz2
import gzip
import lzma
import random

import pyarrow as pa
import pytest
from backports import zstd

from dlexp.formats.compression import Damaged, TooLarge, decompressed, has_long_window
from tests.records.support import rows, write_files, write_tar

PACKERS = {
    "gz": gzip.compress,
    "zst": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "xz": lambda data: lzma.compress(data, preset=0),
    "bz2": bz2.compress,
}
TEXT = random.Random(0).randbytes(150_000).hex().encode()
each_packer = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)


@each_packer
def test_all_members_are_read_with_or_without_padding(pack):
    assert (
        decompressed(pack(TEXT) + pack(b"b") + bytes(8) + pack(b"c") + bytes(4), 1e6)
        == TEXT + b"bc"
    )


@each_packer
def test_damage_in_a_later_member_is_an_error(pack):
    first, second = pack(b"a"), pack(TEXT[:200])
    flipped = second[:30] + bytes([second[30] ^ 0xFF]) + second[31:]
    for damaged in (second[:-1], second[:3], flipped, b"garbage after the end"):
        with pytest.raises(Damaged):
            decompressed(first + damaged, 1e6)


@each_packer
def test_the_limit_is_on_the_content(pack):
    assert len(decompressed(pack(bytes(1000)), 1000)) == 1000
    with pytest.raises(TooLarge):
        decompressed(pack(bytes(1001)), 1000)


def test_zstd_with_the_longest_window_and_a_skippable_frame():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    long = packer.compress(b"long") + packer.flush()
    usual = pa.compress(b" usual", "zstd", asbytes=True)
    assert has_long_window(long)
    assert not has_long_window(usual)
    assert decompressed(b"\x50\x2a\x4d\x18\x02\0\0\0xy" + long + usual, 99) == b"long usual"


@pytest.mark.parametrize("format", ["tar", "folder"])
def test_members_are_decompressed_by_their_ending(format):
    """Each has a name of its own, because a folder takes a.txt.gz and a.txt.xz for copies."""
    named = {f"{end}.txt.{end}": pack(b"one ") + pack(b"two") for end, pack in PACKERS.items()}
    write_tar("d", named) if format == "tar" else write_files("d", named)
    found = rows("dataset.path=d", f"dataset.format={format}", "loader.workers=0")
    assert [row["text"] for row in found] == ["one two"] * len(PACKERS)
