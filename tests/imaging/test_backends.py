"""The boundary of `dlexp.imaging`: a second back end runs the same programs to the same pixels."""

import io
import pickle
import random
from typing import get_args

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import dlexp
from dlexp.contracts import PlainScope
from dlexp.fields.images.recipes import Recipe
from dlexp.fields.images.turbo import TurboDecoder
from dlexp.imaging import backend, ops
from dlexp.imaging.inputs import InputImage, Opener
from dlexp.tally import Tally
from tests.imaging.pillow_backend import PillowBackend
from tests.support import noise
from tests.transforms.pipelines import picture, pipeline
from tests.transforms.test_same_pixels import assert_same

WIDTH, HEIGHT = 41, 30
OPERATIONS = [
    *(ops.Frame(50, 20, -4, 15, padding, (1, 2, 3)) for padding in ops.Padding),
    *(
        ops.Resize(9, 11, (3, 35, 14, 2), (5, 20, 27, 8), ops.Filter.BICUBIC, arithmetic)
        for arithmetic in ops.Arithmetic
    ),
    ops.Affine(33, 35, (0.9, 0.2, -3, -0.1, 1.1, 2), ops.Filter.NEAREST, (4, 5, 6)),
    *(ops.Mirror(), ops.UpsideDown(), ops.Autocontrast(), ops.Equalize()),
    *(ops.Brightness(1.3), ops.Contrast(0.6), ops.Saturation(1.7), ops.Sharpness(1.9)),
    *(ops.Hue(-40), ops.Posterize(3), ops.Solarize(99.5), ops.SolarizeAdd(128, 70)),
    *(ops.GaussianBlur(1.2, 5, 3), ops.BoxBlur(1.4)),
]


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def files():
    """The kernels decode the first two files, decline the next two, and take the last again."""
    images = [noise(WIDTH, HEIGHT, seed).point(lambda level: 20 + level // 2) for seed in range(5)]
    return [
        encoded(images[0], "JPEG"),
        encoded(images[1], "PNG"),
        encoded(images[2], "JPEG", progressive=True),
        encoded(images[3], "BMP"),
        encoded(images[4].convert("L"), "JPEG"),
    ]


def test_every_kind_of_operation_has_an_example():
    assert {type(operation) for operation in OPERATIONS} == set(get_args(ops.Operation))


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: type(operation).__name__)
def test_both_back_ends_give_the_same_views(operation):
    size = getattr(operation, "height", HEIGHT), getattr(operation, "width", WIDTH)
    table = torch.arange(3 * 256).view(3, 256) / 7
    patches = (ops.Patch(1, 2, 3, 4, torch.tensor(-1.0)),)
    results = []
    for runner in (backend.current(), PillowBackend()):
        programs = []
        for image in runner.open(files(), Opener()):
            programs.append(ops.Program(image, [operation]))
            programs.append(ops.Program(image, [operation, ops.Mirror()], table, patches))
        outputs = [np.zeros((5, 1, *size), np.uint8), torch.zeros(5, 3, *size)]
        runner.run(programs, outputs)
        results.append(outputs)
    (our_levels, our_values), (levels, values) = results
    tolerance = 1 if type(operation) is ops.GaussianBlur else 0
    assert levels.any() and (values[:, :, 1:4, 2:6] == -1).all()
    assert np.abs(our_levels.astype(int) - levels).max() <= tolerance
    assert ((our_values - values) * 7).round().abs().max() <= tolerance


def test_a_program_holds_no_address():
    """A copy that was sent through pickle runs after the original's memory has changed."""
    pixels, table = np.array(noise(WIDTH, HEIGHT)), torch.rand(3, 256)
    program = ops.Program(InputImage.of_pixels(pixels), [ops.Mirror()], table)
    expected, found = torch.zeros(2, 3, HEIGHT, WIDTH)
    backend.current().run([program], [expected])
    copy = pickle.loads(pickle.dumps(program))
    pixels[:], table[:] = 0, 0
    backend.current().run([copy], [found])
    assert found.any() and torch.equal(found, expected)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("resize", [24, HEIGHT])
def test_the_recipes_run_on_another_back_end(monkeypatch, train, resize):
    def batch():
        decoder = TurboDecoder(Recipe(train, resize, 20, normalise=True, seed=3), 10**6)
        return decoder.samples(files(), np.arange(5), PlainScope(1, Tally(), rows=5))

    expected, other = batch(), PillowBackend()
    monkeypatch.setattr(backend, "current", lambda: other)
    assert np.array_equal(batch(), expected)
    assert other.seen


@pytest.mark.filterwarnings("ignore")
def test_compiled_transforms_run_on_another_back_end(monkeypatch, caplog):
    dlexp.compile(v2.Identity())  # this settles whether the real kernels compile, which is cached
    rng, other = random.Random(1), PillowBackend()
    monkeypatch.setattr(backend, "current", lambda: other)
    for _ in range(10):
        compiled = dlexp.compile(original := pipeline(rng))
        for seed in range(4):
            given, opened = picture(rng)
            assert_same(compiled, original, given, opened(), seed)
    assert not caplog.text  # the probe, which ran on this back end too, found no disagreement
    assert len(other.seen) > 10
