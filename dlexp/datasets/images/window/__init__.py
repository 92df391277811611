"""Decode just a window of an ordinary JPEG, to libjpeg-turbo's very pixels, without the GIL.

No Python binding of libjpeg-turbo can crop, and its Huffman decoder is slower than this one.
Whatever is unusual or amiss is declined, and goes to the library.
"""
