"""The loaders that `records.py` races: record_peers.py NAME FOLDER WORKERS prints samples/s.

Each is written as its library recommends, with persistent workers, and shuffles.
"""

import json
import os
import sys
import time
from functools import cache, partial
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T
from torchvision.transforms import v2

SEQ_LEN, BATCH = 2048, 64
NORMALISE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRAIN = T.Compose(
    [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(*NORMALISE)]
)
TRAIN_V2 = v2.Compose(
    [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, True),
        v2.Normalize(*NORMALISE),
    ]
)


class Mapped(Dataset):
    def __init__(self, items, load):
        self.items, self.load = items, load

    def __len__(self):
        return len(self.items)

    def __getitem__(self, n):
        return self.load(self.items[n])


def loader(dataset, workers, size=BATCH, **options):
    return DataLoader(
        dataset, size, True, num_workers=workers, persistent_workers=workers > 0, **options
    )


def datasets(folder, workers):
    from datasets import Dataset

    def transform(rows):
        return {
            "image": [TRAIN(one.convert("RGB")) for one in rows["image"]],
            "label": rows["label"],
        }

    data = Dataset.from_parquet(f"{folder}/*.parquet", cache_dir="cache")
    return loader(data.with_transform(transform), workers)


def _for_litdata(file):
    import pyarrow.parquet as pq

    for row in pq.read_table(file).to_pylist():
        yield {"image": row["image"]["bytes"], "label": row["label"]}


def _from_litdata(sample):
    from torchvision.io import decode_jpeg

    data = torch.frombuffer(bytearray(sample["image"]), dtype=torch.uint8)
    return TRAIN_V2(decode_jpeg(data, "RGB")), sample["label"]


def litdata(folder, workers):
    import litdata

    if not os.path.exists("converted"):
        files = sorted(map(str, Path(folder).glob("*.parquet")))
        litdata.optimize(_for_litdata, files, "converted", chunk_bytes="64MB", num_workers=1)
    data = litdata.StreamingDataset("converted", shuffle=True, transform=_from_litdata)
    return litdata.StreamingDataLoader(data, batch_size=BATCH, num_workers=workers)


def webdataset(folder, workers):
    import webdataset as wds

    shards = sorted(map(str, Path(folder).glob("*.tar")))
    data = wds.WebDataset(shards, shardshuffle=len(shards)).shuffle(256).decode("pil")
    data = data.to_tuple("jpg", "txt").map_tuple(TRAIN, str).batched(BATCH)
    return DataLoader(data, None, num_workers=workers, persistent_workers=True)


def memmap(folder, workers):
    files = [np.memmap(file, "<u2", "r", 1024) for file in sorted(Path(folder).glob("*.bin"))]
    each = (len(files[0]) - 1) // SEQ_LEN

    def load(n):
        start = n % each * SEQ_LEN
        return torch.from_numpy(files[n // each][start : start + SEQ_LEN + 1].astype(np.int64))

    return loader(Mapped(range(each * len(files)), load), workers)


def ranges(folder, workers):
    """`folder` is JSON, with the server's settings and the samples to read."""
    import boto3

    about = json.loads(folder)
    client = cache(partial(boto3.client, "s3", **about["client"]))

    def load(n):
        time.sleep(0.02)
        start = 1024 + 2 * n * SEQ_LEN
        wanted = f"bytes={start}-{start + 2 * SEQ_LEN + 1}"
        body = client().get_object(Bucket="bench", Key=about["key"], Range=wanted)["Body"]
        return torch.from_numpy(np.frombuffer(body.read(), "<u2").astype(np.int64))

    return loader(Mapped(range(about["samples"]), load), workers)


def tokenizers(folder, workers):
    from tokenizers import Tokenizer

    (tokenizer := Tokenizer.from_file("tokenizer.json")).enable_truncation(SEQ_LEN)
    lines = [line for file in sorted(Path(folder).glob("*.jsonl")) for line in file.open("rb")]

    def collate(texts):
        return pad_sequence([torch.tensor(e.ids) for e in tokenizer.encode_batch_fast(texts)], True)

    return loader(Mapped(lines, lambda line: json.loads(line)["text"]), workers, collate_fn=collate)


def _unpacked(folder, ending):
    """Loose files, which these libraries open fastest."""
    import tarfile

    if not os.path.exists(ending):
        for shard in Path(folder).glob("*.tar"):
            with tarfile.open(shard) as archive:
                archive.extractall(ending, filter="data")
    return sorted(Path(ending).glob(f"*.{ending}"))


def soundfile(folder, workers):
    import soundfile

    def load(file):
        return torch.from_numpy(soundfile.read(file, dtype="float32")[0]), file.with_suffix(
            ".txt"
        ).read_text()

    def collate(samples):
        return pad_sequence([sound for sound, _ in samples], True), [text for _, text in samples]

    return loader(Mapped(_unpacked(folder, "flac"), load), workers, collate_fn=collate)


def pyav(folder, workers):
    import av

    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])

    def load(file):
        with av.open(str(file)) as video:
            some = zip(range(16), video.decode(video=0), strict=False)
            frames = np.stack([frame.to_ndarray(format="rgb24") for _, frame in some])
        return transform(torch.from_numpy(frames).permute(0, 3, 1, 2))

    return loader(Mapped(_unpacked(folder, "mp4"), load), workers, 8)


def rows(batch):
    first = next(iter(batch.values())) if isinstance(batch, dict) else batch
    return len(first[0] if isinstance(first, list | tuple) else first)


if __name__ == "__main__":
    batches = globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
    sum(map(rows, batches))
    began = time.perf_counter()
    print(sum(map(rows, batches)) / (time.perf_counter() - began))
