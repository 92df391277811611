"""Write the small datasets that the stored training states and manifests belong to."""

import gzip
import io
import json
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SAMPLES = 48
OWN_DATASET = """\
import torch


class Squares(torch.utils.data.Dataset):
    def __init__(self, count):
        self.targets = [int(n % 6 == 0) for n in range(count)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, n):
        return {"square": torch.tensor([n, n * n]), "name": f"sample {n}"}
"""


def picture(sample, format="JPEG"):
    """Every crop of this picture differs from the others, so a digest notices another draw."""
    corners = np.random.default_rng(sample).integers(0, 256, (3, 3, 3), np.uint8)
    image = Image.fromarray(corners).resize((20 + sample % 7, 16 + sample % 5))
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def caption(sample):
    return f"Caption {sample}" + " and more" * (sample % 4)


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def write_tars(folder, members_of):
    for shard in range(3):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
            for sample in range(shard * 16, shard * 16 + 16):
                for ending, data in members_of(sample).items():
                    info = tarfile.TarInfo(f"{sample:03d}.{ending}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
        write(f"{folder}/{shard}.tar", file.getvalue())


def write_parquet(folder, columns_of, **options):
    Path(folder).mkdir()
    for part, samples in enumerate([range(20), range(20, SAMPLES)]):
        table = pa.Table.from_pylist([columns_of(sample) for sample in samples])
        pq.write_table(table, f"{folder}/{part}.parquet", row_group_size=12, **options)


def write_images():
    for sample in range(SAMPLES):
        label = 0 if sample < 8 else 1 + sample % 2  # unequal classes, for sampler=weighted
        ending, format = ("png", "PNG") if sample % 8 == 3 else ("jpg", "JPEG")
        write(f"images/class{label}/{sample:03d}.{ending}", picture(sample, format))
    write("bad_images/class0/000.jpg", b"")
    for sample in range(1, 24):
        data = picture(sample)[: 100 if sample % 5 == 0 else None]
        write(f"bad_images/class{sample // 12}/{sample:03d}.jpg", data)
    pack = [sys.executable, "-m", "dlexp", "pack", "images", "packed", "--shard-mb", "0.012"]
    subprocess.run(pack, check=True)
    write_tars("shards", lambda n: {"cls": str(n % 3).encode(), "jpg": picture(n)})


def write_records():
    for sample in range(SAMPLES):
        write(f"loose/{sample:03d}.jpg", picture(sample))
        write(f"loose/{sample:03d}.txt", caption(sample).encode())
    write_tars("captions", lambda n: {"jpg": picture(n), "txt": caption(n).encode()})
    for part in range(3):
        # The long field makes a file several of the 32 kB runs in which JSONL is shuffled.
        rows = [
            {"n": n, "text": caption(n), "ids": list(range(n % 5 + 1)), "long": "x" * 6000}
            for n in range(part * 16, part * 16 + 16)
        ]
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        write(f"jsonl/{part}.jsonl", lines)
        write(f"jsonl_gz/{part}.jsonl.gz", gzip.compress(lines, mtime=0))

    def photo(n):
        return {"image": {"bytes": picture(n), "path": f"{n}.jpg"}, "label": n % 3}

    write_parquet("row_groups", photo)
    by_page = {"compression": None, "use_dictionary": False, "write_page_index": True}
    write_parquet("pages", photo, **by_page, data_page_size=1, write_batch_size=6)


def write_tokens():
    tokens = np.arange(400, dtype="<u2") * 7
    write("tokens/a.bin", tokens[:200].tobytes())
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, 1, 2)
    write("tokens/a.idx", header + struct.pack("<iqqq", 200, 0, 0, 1))
    np.save("tokens/b.npy", tokens[200:])


def write_all():
    """Write every dataset into the working folder."""
    write_images()
    write_records()
    write_tokens()
    write_parquet("table", lambda n: {"n": n, "half": n / 2, "text": caption(n)})
    for sample in range(12):
        volume = np.arange(216, dtype=np.float32).reshape(1, 6, 6, 6) + sample
        Path("volumes").mkdir(exist_ok=True)
        np.save(f"volumes/{sample:02d}_x.npy", volume)
        np.save(f"volumes/{sample:02d}_y.npy", (volume % 3).astype(np.uint8))
    np.save("weights.npy", np.arange(SAMPLES) % 4 + 0.5)
    Path("stored_dataset.py").write_text(OWN_DATASET)
