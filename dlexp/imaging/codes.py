"""The instructions of a program. This module imports no numba.

A program is a flat array of float64, which holds any address exactly. Each instruction is its
length, its code, the width and height of the picture that it gives, and the arguments named here.
"""

HEAD = 4
"""The numbers before an instruction's arguments."""

# Sources. Each starts a sample.
ENCODED = 0  # address, length: a file that `measure` accepts
PLANES = 1  # address: a picture
INTERLEAVED = 2  # address, channels (1 or 3): H x W x channels

# The last of a view. The next instruction starts from the source again.
STORE = 3  # address, planes, table's address or 0, bytes of a value, whether to bypass the caches

FRAME = 4  # left, top, padding, fill (3): a crop, which may reach outside the picture
RESIZE = 5  # across and down (4 each, as `AxisCrop`), filter, arithmetic
MIRROR = 6
UPSIDE_DOWN = 7
AFFINE = 8  # matrix (6), filter, fill (3)
BRIGHTNESS = 9  # factor
CONTRAST = 10  # factor
SATURATION = 11  # factor
SHARPNESS = 12  # factor
HUE = 13  # steps of 1/256 of a turn
POSTERIZE = 14  # bits to keep
SOLARIZE = 15  # threshold
SOLARIZE_ADD = 16  # threshold, addend
AUTOCONTRAST = 17
EQUALIZE = 18
GAUSSIAN_BLUR = 19  # sigma, kernel's width and height
BOX_BLUR = 20  # sigma

NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING = range(6)  # Pillow's numbers
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)  # paddings, as numpy.pad names them
# A resize rounds between its two passes, so their order shows. torch has shorter weights.
ACROSS_FIRST, DOWN_FIRST, AS_TORCH = range(3)
