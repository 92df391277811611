"""The script that a user would write: ImageFolder, torchvision's transforms and a DataLoader.

It imports nothing of dlexp, and prints each epoch's samples and seconds as JSON.
"""

import argparse
import json
import time

from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--recipe", choices=["eval", "train"], default="eval")
    args = parser.parse_args()

    if args.recipe == "eval":
        geometry = [transforms.Resize(256), transforms.CenterCrop(224)]
    else:
        geometry = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    dataset = ImageFolder(
        args.path, transforms.Compose([*geometry, transforms.ToTensor(), normalise])
    )
    loader = DataLoader(dataset, batch_size=64, num_workers=args.workers, persistent_workers=True)

    epochs = []
    for _ in range(args.epochs):
        start = time.perf_counter()
        samples = sum(len(images) for images, _labels in loader)
        epochs.append({"samples": samples, "seconds": time.perf_counter() - start})
    print(json.dumps(epochs))


if __name__ == "__main__":
    main()
