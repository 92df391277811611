"""Run the image recipe with DALI's operators. DALI's file reader carries the ids as labels."""

import ctypes
from collections.abc import Generator
from importlib.metadata import distributions
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from torch.utils.dlpack import from_dlpack

from dlexp.contracts import Batch, EncodedImages, Feed, Tasks, Work
from dlexp.errors import IncompatibleOptions
from dlexp.loaders import peers
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.dali import Dali


def _check_driver() -> None:
    """Refuse a CUDA driver that is too old for DALI. torch may still work with such a driver."""
    supported = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(supported))
    if supported.value < 13000 and any(distributions(name="nvidia-dali-cuda130")):
        raise IncompatibleOptions(
            "This DALI needs NVIDIA's driver 580 or later. For an older one, run: "
            "pip uninstall nvidia-dali-cuda130 && pip install nvidia-dali-cuda120"
        )


class DaliFeed(Feed):
    def __init__(self, options: "Dali", work: Work) -> None:
        peers.check(work, "loader=dali")
        self._options, self._work = options, work
        self._images: EncodedImages = peers.encoded(work)
        self._recipe = peers.recipe_of(self._images, "loader=dali")
        self._gpu = torch.device(work.device).index if options.backend == "mixed" else None
        if options.backend == "mixed" and not work.device.startswith("cuda"):
            raise IncompatibleOptions("loader.backend=mixed decodes on a GPU. Use device=cuda.")
        if self._gpu is not None:
            _check_driver()
        self.details = {"decoder": f"dali {options.backend}"}

    def _operators(self, files: Any) -> Any:
        recipe, backend = self._recipe, self._options.backend
        decoding = {"device": backend, "output_type": types.RGB, "adjust_orientation": False}
        smooth = {"interp_type": types.INTERP_LINEAR, "antialias": True}
        if recipe.train:  # this operator decodes only the crop
            image = fn.decoders.image_random_crop(files, **decoding)
            image = fn.resize(image, size=[recipe.crop] * 2, **smooth)
        else:
            image = fn.resize(
                fn.decoders.image(files, **decoding), resize_shorter=recipe.resize, **smooth
            )
        gain, bias = recipe.affine
        return fn.crop_mirror_normalize(
            image,
            crop=[recipe.crop] * 2,
            mirror=fn.random.coin_flip() if recipe.train else 0,
            mean=(-bias / gain).tolist(),
            std=(1 / gain).tolist(),
            dtype=types.FLOAT if recipe.normalise else types.UINT8,
        )

    def _pipeline(self, ids: list[int], epoch: int, depth: int) -> Any:
        """Build a pipeline for one epoch, since DALI's reader takes the order when it is built."""
        options, index = self._options, self._images.index
        seed = int(np.random.SeedSequence([self._work.seed, epoch, ids[0]]).generate_state(1)[0])
        size = min(options.batch_size, len(ids))
        pipeline = Pipeline(size, options.workers, self._gpu, seed, prefetch_queue_depth=depth)
        with pipeline:
            root = self._work.store.local_path("")
            files, labels = fn.readers.file(
                file_root=root, files=[*map(index.key, ids)], labels=ids
            )
            pipeline.set_outputs(self._operators(files), labels)
        pipeline.build()
        return pipeline

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        if not (ids := [task.start for task in tasks]):
            return
        size = self._options.batch_size
        count = -(-len(ids) // size)
        depth = min(self._options.prefetch, count)
        done, scheduled = 0, depth

        def who() -> str:
            """Name the files in flight for an error message, since DALI does not name the
            bad one."""
            keys = [*map(self._images.index.key, ids[done * size : (done + depth) * size])]
            return f"DALI, on one of the {len(keys)} files from {keys[0]} to {keys[-1]},"

        with peers.explained(who):
            tally.start()
            pipeline = self._pipeline(ids, epoch, depth)
            tally.lap("build")
            pipeline.schedule_run()  # the first call fills its queue
            while done < scheduled:
                # DALI fills the last batch by starting again.
                outputs = (from_dlpack(out.as_tensor()) for out in pipeline.share_outputs())
                image, labels = (output[: len(ids) - done * size] for output in outputs)
                pipeline.release_outputs()
                if scheduled < count and not tasks.overdue():
                    pipeline.schedule_run()
                    scheduled += 1
                done += 1
                yield peers.labelled(self._images, labels[:, 0].long(), image)
        if done < count:
            tasks.cut_short(done * size)

    def close(self) -> None:
        pass
