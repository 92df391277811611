"""`device=cuda` gives each rank one NVIDIA GPU."""

import os

from dlexp.contracts import Place, Port
from dlexp.devices.prefetching import Prefetching
from dlexp.errors import UsageError


class Cuda(Prefetching):
    def count(self) -> int:
        import torch

        if not torch.cuda.is_available():
            cause = "it sees no GPU" if torch.version.cuda else "it was built without CUDA"
            raise UsageError(
                f"device=cuda cannot run with torch {torch.__version__}: {cause}. "
                "Use device=cpu, or device=auto for the best that there is."
            )
        return torch.cuda.device_count()

    def open(self, place: Place | None = None) -> Port:
        """Open the GPU of the rank at `place`, and make it the current one.

        Without a place, as in `dlexp.batches`, use the program's current GPU. If that is GPU 0,
        which is also torch's default, LOCAL_RANK decides where it names a visible GPU.
        """
        import torch

        from dlexp.devices.cuda.port import CudaPort

        count = self.count()
        if place is None:
            launched = int(os.environ.get("LOCAL_RANK", 0))
            number = torch.cuda.current_device() or (launched if launched < count else 0)
        elif place.local_world > count:
            raise UsageError(
                f"{place.local_world} ranks need a GPU each, and this machine shows {count}. "
                "Lower ranks, or check CUDA_VISIBLE_DEVICES. Under srun, start one task a node."
            )
        else:
            torch.cuda.set_device(number := place.local_rank)
        return CudaPort(number, self.prefetch)
