"""Decode just a window of a baseline JPEG, to libjpeg-turbo's very pixels, without the GIL.

Terms and section numbers are those of ITU-T T.81. A scan is a row-by-row sequence of minimum coded
units (MCUs), each a few 8 x 8 blocks. All of them up to the window's last must be Huffman-decoded,
since nothing marks where one ends, unless restart markers do. Only those inside it are dequantised,
transformed and coloured.

No Python binding of libjpeg-turbo can crop, and its Huffman decoder is slower than this one.
Whatever is unusual or damaged is declined, and goes to the library. Any thread may call these
functions, each with arrays of its own. Bounds are not checked: each function says what it assumes.
"""
