"""Does `explain` name planted bottlenecks, and do its gains hold? Run it from the checkout."""

import sys
import tempfile
import time

import dlexp

IMAGES = "dataset.synthetic.count=1000"
OWN = "dataset=custom loader.batch_size=16 dataset.factory._target_=tests.user_code."
LINK = "device._target_=tests.fakes.SlowLink dataset.limit=192 loader.batch_size=16"
SCENARIOS = [
    ("storage", f"{IMAGES} storage.delay_ms=15 loader.batch_size=16"),
    ("storage", f"{IMAGES} loader=pipeline loader.readers=2 storage.delay_ms=20"),
    ("storage", "dataset=files storage.delay_ms=5"),
    ("storage", "dataset=parquet dataset.synthetic.rows=20000 dataset.synthetic.group_rows=1000 "
     "storage.delay_ms=30"),
    ("storage", f"{OWN}Squares dataset.factory.count=4000 dataset.factory.pause=0.01"),
    ("decode", IMAGES),
    ("decode", f"{IMAGES} loader=pipeline loader.workers=1 dataset.recipe=train"),
    ("decode", f"{IMAGES} loader.workers=1 loader.batch_size=16 dataset.transform._partial_=true "
     "dataset.transform._target_=tests.user_code.heavy_transform"),
    ("decode", f"{OWN}Augmented dataset.factory.count=1000 dataset.factory.pause=0.005 "
     "loader.workers=1"),
    ("decode", "dataset=graph loader=pipeline loader.workers=1"),
    ("transfer", f"{IMAGES} loader=pipeline {LINK}"),
    ("transfer", f"{IMAGES} dataset.decoder=turbo {LINK}"),
    ("step", f"{IMAGES} loader=pipeline step=sleep step.ms=200"),
    ("step", "dataset=volumes dataset.crop=64 step=sleep step.ms=150"),
]  # fmt: skip


def call(function, words):
    with tempfile.TemporaryDirectory() as folder:
        return function([*words, "tracking.enabled=false", f"hydra.run.dir={folder}"])


def real_rate(words) -> float:
    return call(dlexp.run, [*words, "epochs=2", "duration_s=3"]).summary.samples_per_s


if __name__ == "__main__":
    for number in map(int, sys.argv[1:] or range(len(SCENARIOS))):
        planted, words = SCENARIOS[number][0], SCENARIOS[number][1].split()
        start = time.perf_counter()
        verdict = call(dlexp.explain, words).verdict
        seconds = time.perf_counter() - start
        line = f"{number}: {planted}: named {verdict.bottleneck} in {seconds:.0f} s"
        for idea in verdict.suggestions[:1]:
            gain = real_rate([*words, *idea.overrides]) / real_rate(words)
            line += f"; {' '.join(idea.overrides)} claimed {idea.gain:.2f}x, "
            line += f"gave {gain:.2f}x ({gain / idea.gain - 1:+.0%})"
        print(line, flush=True)
