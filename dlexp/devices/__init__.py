"""The `device` options, which move batches to a GPU or a TPU, or leave them on the host.

Each module holds a `Device`, whose fields are the config keys, and the `Port` that it opens. A port
is one rank's open device, and its `feed` method moves the batches.
"""
