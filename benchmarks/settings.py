"""What a slow store, too many workers and the decoded cache do to `loader=pipeline`.

Each pair takes turns in fresh processes, on warm ImageNet-like files. Later epochs count.
"""

import argparse
import statistics

import photos
from transforms import Work, apart

PLAIN = Work("imagenet", "reference", 24_000, epochs=1)
CACHED = ("loader.decoded_cache=memory",)
PAIRS = {
    "100 ms for each read": (PLAIN._replace(words=("storage.delay_ms=100",)), "pipeline", PLAIN),
    "8 workers": (
        PLAIN._replace(samples=4000, words=("loader.workers=8",)),
        "pipeline",
        PLAIN._replace(samples=4000),
    ),
    "cache, the built-in evaluation": (
        Work("imagenet", "", 2000, words=CACHED, epochs=12),
        "DataLoader",
        Work("imagenet", "evaluation", 1024),
    ),
    "cache, timm's evaluation": (
        Work("imagenet", "timm_evaluation", 2000, words=CACHED, epochs=12),
        "DataLoader",
        Work("imagenet", "timm_evaluation", 1024),
    ),
    "cache, torchvision's reference": (
        Work("imagenet", "reference", 2000, words=CACHED, epochs=4),
        "DataLoader",
        Work("imagenet", "reference", 1024),
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=PAIRS)
    parser.add_argument("--rounds", type=int, default=3)
    args, path = parser.parse_args(), photos.folder("imagenet")
    for title in args.pairs:
        work, other, plain = PAIRS[title]
        rates = [
            (apart("pipeline", work, path), apart(other, plain, path)) for _ in range(args.rounds)
        ]
        ratios = [ours / theirs for ours, theirs in rates]
        print(
            f"{title}: {statistics.median(rate for rate, _ in rates):,.0f}/s, "
            f"{statistics.median(ratios):.2f}x {other} ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
