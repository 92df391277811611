"""DALI as its tutorial has it: one pipeline for all epochs, and its iterator for torch.

It imports nothing of dlexp, and prints the images a second of later epochs.
"""

import sys
import time

from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator


@pipeline_def(batch_size=64, num_threads=2, device_id=None)
def evaluation(path):
    files, labels = fn.readers.file(file_root=path, name="files")
    images = fn.decoders.image(files, device="cpu", output_type=types.RGB)
    images = fn.resize(images, resize_shorter=256, interp_type=types.INTERP_LINEAR, antialias=True)
    mean, std = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    return fn.crop_mirror_normalize(images, crop=(224, 224), mean=mean, std=std), labels


def rate(path: str) -> float:
    loader = DALIGenericIterator(evaluation(path), ["x", "y"], reader_name="files", auto_reset=True)
    for _ in range(2):
        start = time.perf_counter()
        count = sum(len(batch["x"]) for (batch,) in loader)
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    print(round(rate(sys.argv[1])))
