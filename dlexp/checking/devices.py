"""Check that each path to a device gives the same values as the CPU.

Each public function is one check, and runs in a process of its own. It returns a sentence if it
passes, and raises otherwise. An argument `device` that is a list holds the overrides that select
the device, and `options` are passed to `dlexp.batches`.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dlexp
from dlexp.checking.findings import NotTried
from dlexp.contracts import Batch, Device, Place, Port
from dlexp.devices.moving import map_movable
from dlexp.errors import DlexpError
from dlexp.runtime.memory import page_aligned
from dlexp.tally import Tally

_COPY_BYTES, _COPIES = 64 << 20, 8
_IMAGES = ["dataset.synthetic.count=96", "loader.batch_size=8", "loader.workers=2"]
_PIPELINE = [*_IMAGES, "loader=pipeline", "dataset.decoder=pillow"]
_GRAPH = ["dataset=graph", "dataset.synthetic.scale=0.05", "loader=pipeline"]
_WRONG = (
    "Do not train on this device. Run its maker's diagnostics, check that torch is built for "
    "its driver, and report it if those are fine."
)


def _same(ours: torch.Tensor, theirs: torch.Tensor, what: str, within: float = 0) -> None:
    ours = ours.cpu()
    if ours.shape != theirs.shape or not ((ours.double() - theirs.double()).abs() <= within).all():
        raise DlexpError(f"{what} differs from the CPU's. {_WRONG}")


def copies(link: object, device: Device, number: int, count: int) -> str:
    """Copy each common dtype to one of `count` devices and back, and time large copies."""
    port, random = device.open(Place(number, count, number, count)), np.random.default_rng(0)
    for dtype in (torch.uint8, torch.int64, torch.float16, torch.float32):
        sent = torch.from_numpy(random.integers(0, 255, (64, 4099))).to(dtype)
        for batch in port.feed(iter([{"id": torch.arange(64), "x": sent.clone()}]), Tally()):
            _same(batch["x"], sent, f"A copy of {dtype} on {port.name}")
    large = {"id": torch.arange(1), "x": torch.from_numpy(port.allocate(_COPY_BYTES)).zero_()}
    for _ in range(2):  # the first round allocates memory, so only the second counts
        began = time.perf_counter()
        for _ in port.feed(iter([large] * _COPIES), Tally()):
            pass
        port.wait()
    rate = _COPIES * _COPY_BYTES / (time.perf_counter() - began) / 1e9
    return f"{port.details.get('gpu', port.name)} takes {rate:.1f} GB/s. {_link(port)}"


def _link(port: Port) -> str:
    """Describe the GPU's PCIe link. Call this right after a copy, as an idle link slows down."""
    try:
        gpu: Any = torch.cuda.get_device_properties(port.name)
        bus = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        speed, lanes = (
            float(Path("/sys/bus/pci/devices", bus, f"current_link_{name}").read_text().split()[0])
            for name in ("speed", "width")
        )
    except (AssertionError, AttributeError, OSError, RuntimeError, ValueError):
        return "Its link's rate is unknown."
    return f"Its PCIe link of {lanes:g} lanes carries up to {speed * lanes / 8:.1f} GB/s."


def _tensors(words: Sequence[str], options: dict[str, Any]) -> Iterator[torch.Tensor]:
    """Return all tensors of an epoch.

    The batches are kept until the epoch ends, so a buffer that was reused too soon has wrong
    values.
    """
    found: list[Any] = []
    with closing(dlexp.batches(list(words), **options)) as batches:
        kept: list[Batch] = list(batches)
    for batch in kept:
        map_movable(batch, found.append)
    return (value for value in found if isinstance(value, torch.Tensor))


def _compare(
    common: list[str], there: list[str], options: dict[str, Any], what: str, within: float = 0
) -> None:
    """Raise unless an epoch with the overrides `there` equals the CPU's, to `within`."""
    expected = _tensors([*common, "device=cpu"], options)
    for ours, theirs in zip(_tensors([*common, *there], options), expected, strict=True):
        _same(ours, theirs, what, within)


def pinned_reuse(link: object, device: list[str], options: dict[str, Any]) -> str:
    """Check that reusing pinned buffers corrupts no batch of `loader=pipeline`."""
    _compare(_PIPELINE, device, options, "A batch from a reused buffer")
    return "Batches from reused buffers equal the CPU's."


def normalising(link: object, device: list[str], options: dict[str, Any]) -> str:
    """Check that `dataset.normalise=device` gives the CPU's images."""
    _compare(_PIPELINE, [*device, "dataset.normalise=device"], options, "A normalised image", 1e-4)
    return "Images that the device normalises equal the CPU's."


def graph_kernels(link: object, device: list[str], options: dict[str, Any]) -> str:
    """Check the GPU's graph sampling and feature cache, and time gathering from the host."""
    if find_spec("triton") is None:
        raise NotTried("Triton is not installed.")
    from dlexp.datasets.graph.hot_cold import HotCold

    for place in ("device", "pinned"):
        words = [*device, f"sampler.csr={place}", "dataset.features=cached"]
        _compare(_GRAPH, words, options, f"A subgraph with sampler.csr={place}")
    table = np.zeros((200_000, 256), np.float32)
    gather, ids = HotCold(table, np.arange(1), "cuda"), torch.randperm(len(table), device="cuda")
    torch.cuda.synchronize()
    began = time.perf_counter()
    gather(ids, page_aligned)  # this synchronises, because it reads back its hit count
    rate = table.nbytes / (time.perf_counter() - began) / 1e9
    return (
        f"Subgraphs and features equal the CPU's. Gathering from the host runs at {rate:.1f} GB/s."
    )


def dali_decoder(link: object, device: list[str], options: dict[str, Any]) -> str:
    """Check that DALI's GPU decoder gives nearly the images of its CPU decoder."""
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        raise NotTried("DALI is not installed. Run: pip install 'dlexp[dali]'")
    words = [*_IMAGES, "loader=dali", "dataset.dtype=uint8"]
    ours = _tensors([*words, *device, "loader.backend=mixed"], options)
    for image, expected in zip(ours, _tensors([*words, "device=cpu"], options), strict=True):
        if (image.cpu().float() - expected).abs().mean() > 3:  # the decoders round differently
            raise DlexpError(f"An image from DALI's GPU decoder differs from the CPU's. {_WRONG}")
    return "Its images are within 3 grey levels of its CPU decoder's, on average."
