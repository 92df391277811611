"""`dlexp.compile`, which runs a torchvision or timm transform on the back end of `dlexp.imaging`.

A step of the transform is planned rather than run. Its plan draws the same random numbers as the
library would, and appends typed operations to a `Picture`. The picture is rendered at the end, or
earlier if a step without a plan needs real pixels. One call without the GIL can therefore decode
and transform many samples.
"""
