"""Execute the instructions of `codes` without the GIL. Addresses and sizes are not checked."""

import numpy as np

from dlexp.imaging import ops
from dlexp.imaging.cpu import codes, colour, filters, geometry
from dlexp.imaging.cpu.codes import HEAD
from dlexp.imaging.cpu.resize import reach, resize
from dlexp.imaging.cpu.store import store
from dlexp.imaging.decode import png
from dlexp.imaging.decode.jpeg import header, scan, vectors
from dlexp.index import Array
from dlexp.native import array_at, compiled_with
from dlexp.native.lanes import Lanes

_USED = (ops, codes, colour, filters, geometry, png, header, scan, vectors, Lanes, resize, store)
_compiled = compiled_with(*_USED)


@_compiled
def measure(files: Array, library: Array) -> Array:
    """Read the header of each file, and return a row of verdict, width and height for each.

    A row of `files` holds a file's address and length. The verdicts are those of `png.parse`, and a
    JPEG that the kernels can decode is `png.PLAIN`. `library` is the result of `png.libdeflate`.
    """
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
def _axis(numbers: Array) -> ops.Axis:
    return int(numbers[0]), int(numbers[1]), int(numbers[2]), int(numbers[3])


@_compiled
def _window(program: Array, at: int) -> tuple[Array, int]:
    """Return the part of a picture that its views read, and the offset of the next sample.

    `at` is the offset of the picture's load instruction. The part is given as left, top, right and
    bottom. Only a view that begins with a crop or a resize can read less than the whole picture.
    """
    width, height = int(program[at + HEAD]), int(program[at + HEAD + 1])
    window, opens_view = np.array([width, height, 0, 0]), True
    at += int(program[at])
    while at < len(program) and program[at + 1] >= codes.STORE:
        code, arguments = program[at + 1], program[at + HEAD :]
        if opens_view:
            left, top, right, bottom = 0, 0, width, height
            if code == codes.RESIZE:
                left, right = reach(_axis(arguments[2:]), int(arguments[10]), int(arguments[0]))
                top, bottom = reach(_axis(arguments[6:]), int(arguments[10]), int(arguments[1]))
            elif code == codes.FRAME and arguments[4] == codes.CONSTANT:
                left, top = int(arguments[2]), int(arguments[3])
                right, bottom = left + int(arguments[0]), top + int(arguments[1])
            window[0], window[1] = min(window[0], left), min(window[1], top)
            window[2], window[3] = max(window[2], right), max(window[3], bottom)
        opens_view = code == codes.STORE
        at += int(program[at])
    for axis, size in enumerate((width, height)):
        window[axis] = min(max(window[axis], 0), size - 1)
        window[axis + 2] = min(max(window[axis + 2], window[axis] + 1), size)
    return window, at


@_compiled
def _load(load: Array, window: Array, scratch: Array, library: Array) -> Array:
    """Run a load instruction. Return the picture, or an empty array if the file is declined.

    Only the pixels inside `window` are valid.
    """
    code, width, height, address = load[1], int(load[HEAD]), int(load[HEAD + 1]), load[HEAD + 2]
    shape, size = (3, height, width), 3 * height * width
    if code == codes.PLANES:
        picture: Array = array_at(address, shape, np.uint8)
        return picture
    if code == codes.INTERLEAVED:
        channels = int(load[HEAD + 3])
        rows = array_at(address, (height, width * channels), np.uint8)
        memory = scratch if size <= len(scratch) else np.empty(size, np.uint8)
        picture = memory[:size].reshape(shape)
        for y in range(window[1], window[3]):
            png.separate(rows[y], channels, picture, y, window[0], window[2])
        return picture
    data = array_at(address, int(load[HEAD + 3]), np.uint8)
    if data[0] == 0xFF:
        frame, quantisers, huffman = header.tables()
        done = header.parse(data, frame, quantisers, huffman)
        done = done and scan.decode(data, frame, quantisers, huffman, window, scratch)
    else:
        done = png.decode(data, window, scratch, library)
    return scratch[:size].reshape(shape) if done else np.empty((0, 0, 0), np.uint8)


@_compiled
def _apply(code: int, a: Array, picture: Array, out: Array) -> None:
    """Run the kernel of one operation. `a` holds its arguments, and `out` has the result's size."""
    planes, new_planes = picture.reshape(3, -1), out.reshape(3, -1)
    if code == codes.FRAME:
        geometry.frame(picture, int(a[2]), int(a[3]), int(a[4]), a[5:], out)
    elif code == codes.RESIZE:
        resize(picture, _axis(a[2:]), _axis(a[6:]), int(a[10]), int(a[11]), out)
    elif code == codes.MIRROR:
        geometry.mirror(picture, out)
    elif code == codes.UPSIDE_DOWN:
        geometry.upside_down(picture, out)
    elif code == codes.AFFINE:
        geometry.affine(picture, a[2:], int(a[8]), a[9:], out)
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
    """Execute instructions, and return -1 once all of them have run.

    If a decoder declines a file, execution stops there, and the result is the offset of that file's
    load instruction. `scratch` receives each loaded picture, so no other thread may use it
    meanwhile. The operations write into two buffers in turn.
    """
    buffers = np.empty((2, 0), np.uint8)
    at = turn = 0
    while at < len(program):
        window, end = _window(program, at)
        picture = loaded = _load(program[at:], window, scratch, library)
        if not loaded.size:
            return at
        at += int(program[at])
        while at < end:
            code, a = int(program[at + 1]), program[at + HEAD :]
            if code == codes.STORE:
                planes = picture.reshape(3, -1)[: int(a[1])]
                store(planes, int(a[0]), int(a[2]), int(a[3]))
                picture = loaded
            else:
                _, height, width = picture.shape
                if code in (codes.FRAME, codes.RESIZE, codes.AFFINE):
                    width, height = int(a[0]), int(a[1])
                size = 3 * width * height
                if size > buffers.shape[1]:
                    buffers = np.empty((2, size), np.uint8)
                out = buffers[turn, :size].reshape((3, height, width))
                _apply(code, a, picture, out)
                picture, turn = out, 1 - turn
            at += int(program[at])
    return -1
