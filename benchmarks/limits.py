"""Try each size limit on a small file that claims or decodes to gigabytes.

Each runs in a process of its own, which is ended at 1 GB above its idle size or after 20 s.
With --group-gb, it measures the memory that one large Parquet row group takes instead.
"""

import argparse
import io
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
import zlib
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

CHILD = """
import sys, dlexp, torch, pyarrow.parquet, dlexp.fields.images.turbo as turbo
turbo.compile_kernels()
print(flush=True)
try:
    with dlexp.batches(sys.argv[1:]) as batches:
        print(f"{sum(len(batch['id']) for batch in batches):,} samples")
except dlexp.DlexpError as error:
    print(error)
"""


def run(words: list[str], most_mb: float, most_s: float) -> tuple[float, float, str]:
    """The growth in MB of the process with its children, its seconds, and what it printed."""
    command = [sys.executable, "-c", CHILD, *words]
    with psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as child:
        child.stdout.readline()
        idle, start, grown = child.memory_full_info().pss, time.monotonic(), 0.0
        while child.poll() is None:
            try:
                family = [child, *child.children(recursive=True)]
                grown = max(grown, (sum(p.memory_full_info().pss for p in family) - idle) / 1e6)
            except psutil.Error:
                continue
            if grown > most_mb or time.monotonic() - start > most_s:
                child.kill()
                return grown, time.monotonic() - start, "ENDED AT THE CAP"
            time.sleep(0.02)
        return grown, time.monotonic() - start, child.stdout.read().strip()


def png(width: int, height: int) -> bytes:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99)))


def archive(path: Path, method: int, claim: int | None) -> None:
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as zipped:
        with zipped.open("x.npy", "w") as member:
            for _ in range(1200):
                member.write(bytes(10**6))
        zipped.filelist[0].file_size = claim or zipped.filelist[0].file_size
        zipped.writestr("edge_index.npy", b"")


def cases(root: Path):
    def folder(name: str) -> Path:
        (root / name).mkdir()
        return root / name

    for name, size in {
        "square": (60_000, 60_000),
        "tall": (1, 170_000_000),
        "wide": (170_000_000, 1),
    }.items():
        (folder(name) / "a.png").write_bytes(png(*size))
        yield f"A {name} PNG", [f"dataset.path={root / name}"]
    with (folder("large") / "a.png").open("wb") as file:
        file.truncate(3 * 10**9)
    yield "An image file of 3 GB", [f"dataset.path={root}/large"]
    for name, kind in {"member": tarfile.REGTYPE, "name": tarfile.GNUTYPE_LONGNAME}.items():
        info = tarfile.TarInfo("a.jpg")
        info.size, info.type = 3 * 10**9, kind
        with (root / f"{name}.tar").open("wb") as file:
            file.write(info.tobuf())
            file.truncate(info.size + 10240)
        yield f"A tar {name} of 3 GB", ["dataset=shards", f"dataset.path={root}/{name}.tar"]
    volumes = ["dataset=volumes", "dataset.max_array_mb=10", "dataset.image_key=x"]
    for name, method, claim in (("deflate", 8, None), ("bzip2", 12, 1000), ("lzma", 14, 1000)):
        archive(folder(name) / "a_x.npz", method, claim)
        yield f"An .npz of 1.2 GB, with {name}", [*volumes, f"dataset.path={root / name}"]
        yield (
            "The same as a graph",
            ["dataset=graph", "dataset.max_graph_mb=10", f"dataset.path={root / name}"],
        )
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**10,)}
    )
    (folder("npy") / "a_x.npy").write_bytes(header.getvalue())
    yield "An .npy that claims 80 GB", [*volumes, f"dataset.path={root}/npy"]
    np.save(folder("crop") / "a_x.npy", np.zeros((1000, 1, 1, 1)))
    yield "A crop of 17 GB", ["dataset=volumes", "dataset.crop=128", f"dataset.path={root}/crop"]
    torch.save(
        {"x": torch.zeros(1).expand(10**6, 10**6), "edge_index": torch.zeros(2, 0)}, root / "g.pt"
    )
    yield "Features that are one number, expanded", ["dataset=graph", f"dataset.path={root}/g.pt"]
    strings = pa.DictionaryArray.from_arrays(np.zeros(18_000, np.int32), ["x" * 100_000])
    for name, column in {
        "dictionary": strings,
        "dictionary in one list": pa.ListArray.from_arrays([0, len(strings)], strings),
        "run of numbers": pa.ListArray.from_arrays([0, 2 * 10**8], np.zeros(2 * 10**8)),
    }.items():
        pq.write_table(pa.table({"c": column}), root / name, store_schema=False)
        yield (
            f"A Parquet {name}",
            ["dataset=parquet", "dataset.max_group_mb=10", f"dataset.path={root / name}"],
        )


def one_group(root: Path, size: float) -> None:
    rows, rng = int(size / 1024), np.random.default_rng(0)
    text = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(50_000), int(size / 50_000), [None, pa.py_buffer(rng.bytes(int(size)))]
    )
    for name, columns in {
        "128 columns of numbers": dict.fromkeys(map(str, range(128)), rng.random(rows)),
        "values of 50 kB": {"c": text.cast(pa.large_binary())},
    }.items():
        options = {"row_group_size": rows, "use_dictionary": False, "write_batch_size": 16}
        pq.write_table(pa.table(columns), root / "a.parquet", compression=None, **options)
        for mode in (
            "loader=pipeline",
            "loader=pipeline sampler=shuffle",
            "loader=torch sampler=shuffle",
        ):
            words = ["dataset=parquet", f"dataset.path={root}/a.parquet", *mode.split()]
            grown, seconds, said = run(words, 3 * size / 1e6, 300)
            print(f"| {name} | `{mode}` | {grown * 1e6 / size:.2f}x | {seconds:.1f} s | {said} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group-gb", type=float)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.group_gb:
            one_group(Path(folder), args.group_gb * 1e9)
            return
        for name, words in cases(Path(folder)):
            grown, seconds, said = run([*words, "loader=pipeline"], 1000, 20)
            print(
                f"| {name} | {grown:.0f} MB | {seconds:.1f} s | {said.replace(folder, '')} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
