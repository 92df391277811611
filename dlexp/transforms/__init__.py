"""`dlexp.compile`: run a torchvision or timm transform in the kernels of `dlexp.imaging`.

A step is not run but planned: it makes the library's own random draws, and adds its operations to
a `Picture`, which is only a list of them. That is rendered at the end, or when a step that has no
plan needs real pixels. So one call without the GIL decodes and transforms many samples.
"""
