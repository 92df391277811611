"""The CPU back end: numba kernels, and all the code that passes them host addresses.

`backend` encodes typed operations as the instructions of `codes`, and `program` executes those in
one call without the GIL. Inside this package a picture is a contiguous uint8 array of 3 x H x W,
and a grey picture has three equal planes. Each kernel reads one picture and fills another, so an
input is never changed and can serve several views or epochs.
"""
