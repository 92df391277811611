"""Decode and transform pictures without the GIL, to Pillow's very pixels.

A picture is three planes of bytes, 3 x H x W and contiguous. A grey one has three equal planes.
Each kernel reads one picture and fills another, so a source can serve several views or epochs.
`program` runs a list of kernels in one call. Python uses it through `sources` and `running`.
"""
