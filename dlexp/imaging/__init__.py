"""Decode and transform pictures without the GIL, and get exactly the pixels that Pillow gives.

A caller describes the work as an `ops.Program`, which is an `inputs.InputImage` and a list of typed
operations, and hands it to a `backend.Backend`. Programs hold no addresses. The only back end so
far is `cpu`, which runs numba kernels and reads files with the parsers in `decode`.
"""
