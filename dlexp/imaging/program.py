"""Run a program of `codes` in one call without the GIL. Addresses and sizes are not checked."""

import numpy as np

from dlexp.imaging import codes, colour, filters, geometry, png
from dlexp.imaging.codes import HEAD
from dlexp.imaging.jpeg import header, scan, vectors
from dlexp.imaging.lanes import Lanes
from dlexp.imaging.resize import Axis, reach, resize
from dlexp.imaging.store import store
from dlexp.index import Array
from dlexp.native import array_at, compiled_with

USED = (codes, colour, filters, geometry, png, header, scan, vectors, Lanes, resize, store)
_compiled = compiled_with(*USED)


@_compiled
def measure(files: Array, library: Array) -> Array:
    """From each file's address and length, return `png.parse`'s three numbers, for JPEGs too."""
    found = np.zeros((len(files), 3), np.int64)
    frame, quantisers, huffman = header.tables()
    for n in range(len(files)):
        data = array_at(files[n, 0], files[n, 1], np.uint8)
        if header.parse(data, frame, quantisers, huffman):
            found[n] = png.PLAIN, frame[header.WIDTH], frame[header.HEIGHT]
        else:
            found[n] = png.parse(data, library)
    return found


@_compiled
def _axis(numbers: Array) -> Axis:
    return int(numbers[0]), int(numbers[1]), int(numbers[2]), int(numbers[3])


@_compiled
def _window(program: Array, at: int) -> tuple[Array, int]:
    """Return the box that the views of the source at `at` need, and where the next source is."""
    width, height = int(program[at + 2]), int(program[at + 3])
    window, opens_view = np.array([width, height, 0, 0]), True
    at += int(program[at])
    while at < len(program) and program[at + 1] >= codes.STORE:
        code, wide, high = program[at + 1], int(program[at + 2]), int(program[at + 3])
        arguments = program[at + HEAD :]
        if opens_view:
            left, top, right, bottom = 0, 0, width, height
            if code == codes.RESIZE:
                left, right = reach(_axis(arguments), int(arguments[8]), wide)
                top, bottom = reach(_axis(arguments[4:]), int(arguments[8]), high)
            elif code == codes.FRAME and arguments[2] == codes.CONSTANT:
                left, top = int(arguments[0]), int(arguments[1])
                right, bottom = left + wide, top + high
            window[0], window[1] = min(window[0], left), min(window[1], top)
            window[2], window[3] = max(window[2], right), max(window[3], bottom)
        opens_view = code == codes.STORE
        at += int(program[at])
    for axis, size in enumerate((width, height)):
        window[axis] = min(max(window[axis], 0), size - 1)
        window[axis + 2] = min(max(window[axis + 2], window[axis] + 1), size)
    return window, at


@_compiled
def _load(source: Array, window: Array, scratch: Array, library: Array) -> Array:
    """Return the picture of a source's instruction, or an empty one if its file is declined."""
    code, width, height, address = source[1], int(source[2]), int(source[3]), source[HEAD]
    shape, size = (3, height, width), 3 * height * width
    if code == codes.PLANES:
        picture: Array = array_at(address, shape, np.uint8)
        return picture
    if code == codes.INTERLEAVED:
        channels = int(source[HEAD + 1])
        rows = array_at(address, (height, width * channels), np.uint8)
        memory = scratch if size <= len(scratch) else np.empty(size, np.uint8)
        picture = memory[:size].reshape(shape)
        for y in range(window[1], window[3]):
            png.separate(rows[y], channels, picture, y, window[0], window[2])
        return picture
    data = array_at(address, int(source[HEAD + 1]), np.uint8)
    if data[0] == 0xFF:
        frame, quantisers, huffman = header.tables()
        done = header.parse(data, frame, quantisers, huffman)
        done = done and scan.decode(data, frame, quantisers, huffman, window, scratch)
    else:
        done = png.decode(data, window, scratch, library)
    return scratch[:size].reshape(shape) if done else np.empty((0, 0, 0), np.uint8)


@_compiled
def _apply(code: int, a: Array, picture: Array, out: Array) -> None:
    """Run one kernel with the arguments `a`."""
    planes, new_planes = picture.reshape(3, -1), out.reshape(3, -1)
    if code == codes.FRAME:
        geometry.frame(picture, int(a[0]), int(a[1]), int(a[2]), a[3:], out)
    elif code == codes.RESIZE:
        resize(picture, _axis(a), _axis(a[4:]), int(a[8]), int(a[9]), out)
    elif code == codes.MIRROR:
        geometry.mirror(picture, out)
    elif code == codes.UPSIDE_DOWN:
        geometry.upside_down(picture, out)
    elif code == codes.AFFINE:
        geometry.affine(picture, a, int(a[6]), a[7:], out)
    elif code in (codes.BRIGHTNESS, codes.CONTRAST):
        grey = colour.mean_luma(planes) if code == codes.CONTRAST else 0
        colour.from_grey(planes, grey, a[0], new_planes)
    elif code == codes.SATURATION:
        colour.saturation(planes, a[0], new_planes)
    elif code == codes.SHARPNESS:
        filters.sharpness(picture, a[0], out)
    elif code == codes.HUE:
        colour.hue(planes, int(a[0]), new_planes)
    elif code == codes.POSTERIZE:
        colour.posterize(planes, int(a[0]), new_planes)
    elif code == codes.SOLARIZE:
        colour.solarize(planes, a[0], new_planes)
    elif code == codes.SOLARIZE_ADD:
        colour.solarize_add(planes, a[0], int(a[1]), new_planes)
    elif code == codes.AUTOCONTRAST:
        colour.autocontrast(planes, new_planes)
    elif code == codes.EQUALIZE:
        colour.equalize(planes, new_planes)
    elif code == codes.GAUSSIAN_BLUR:
        filters.gaussian_blur(picture, a[0], int(a[1]), int(a[2]), out)
    else:
        filters.box_blur(picture, a[0], out)


@_compiled
def execute(program: Array, scratch: Array, library: Array) -> int:
    """Return -1, or stop at the first file that is declined and return its instruction's offset.

    `scratch` is the calling thread's own, and holds each source. Kernels fill two buffers in turn.
    """
    buffers = np.empty((2, 0), np.uint8)
    at = turn = 0
    while at < len(program):
        window, end = _window(program, at)
        picture = source = _load(program[at:], window, scratch, library)
        if not source.size:
            return at
        at += int(program[at])
        while at < end:
            code, a = int(program[at + 1]), program[at + HEAD :]
            if code == codes.STORE:
                planes = picture.reshape(3, -1)[: int(a[1])]
                store(planes, int(a[0]), int(a[2]), int(a[3]), a[4] != 0)
                picture = source
            else:
                width, height = int(program[at + 2]), int(program[at + 3])
                size = 3 * width * height
                if size > buffers.shape[1]:
                    buffers = np.empty((2, size), np.uint8)
                out = buffers[turn, :size].reshape((3, height, width))
                _apply(code, a, picture, out)
                picture, turn = out, 1 - turn
            at += int(program[at])
    return -1
