"""Run an SPDL pipeline that decodes images, with the recipe as FFmpeg filters, and batches them."""

import signal
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import spdl.io
import torch
from spdl.pipeline import PipelineBuilder

from dlexp.contracts import Batch, EncodedImages, Feed, Task, Tasks, Work
from dlexp.errors import DlexpError, IncompatibleOptions, SampleError, StallError, describe
from dlexp.loaders import peers
from dlexp.runtime.openmp import one_core_each
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.loaders.spdl import Spdl


class SpdlFeed(Feed):
    def __init__(self, options: "Spdl", work: Work) -> None:
        peers.check(work, "loader=spdl")
        self._options, self._work = options, work
        self._images: EncodedImages = peers.encoded(work)
        self._recipe = peers.recipe_of(self._images, "loader=spdl")
        self._gain, self._bias = torch.from_numpy(self._recipe.affine)[:, :, None, None]
        self._one_core = one_core_each()
        self.details = {"decoder": "ffmpeg"}
        handler = signal.getsignal(signal.SIGTERM)
        try:
            spdl.io.utils.set_ffmpeg_log_level(8)  # FFmpeg warns of each JPEG's colour range
        except Exception:
            raise IncompatibleOptions(
                "loader=spdl needs FFmpeg's libraries. Debian: apt install ffmpeg"
            ) from None
        with suppress(ValueError, TypeError):  # only the main thread may set a handler
            signal.signal(signal.SIGTERM, handler)  # SPDL's own prints a stack trace

    def _filters(self, width: int, height: int, epoch: int, sample: int) -> str:
        (x, y, flip), size = self._recipe.view(width, height, epoch, sample), self._recipe.crop
        steps = [f"scale={x.resized}:{y.resized}:flags=bilinear", "format=rgb24"]
        if self._recipe.train:
            steps.insert(0, f"crop={x.length}:{y.length}:{x.start}:{y.start}:exact=1")
        else:
            steps.append(f"crop={size}:{size}:{x.origin}:{y.origin}")
        if flip:
            steps.append("hflip")
        return ",".join(steps)

    def _decode(self, epoch: int, task: Task) -> tuple[int, Any]:
        """Decode one image. An error is returned, since SPDL would only log a raised one."""
        path = self._work.store.local_path(self._images.index.key(task.start)) or ""
        try:
            with open(path, "rb") as file:  # FFmpeg takes % and : in a name for its own syntax
                packets = spdl.io.demux_image(data := file.read())
            filters = self._filters(packets.width, packets.height, epoch, task.start)
            frame = spdl.io.decode_packets(packets, filter_desc=filters)
            del data
            return task.start, frame
        except Exception as error:
            return task.start, SampleError(f"SPDL failed on {path}: {describe(error)[:200]}")

    def _collate(self, pairs: list[tuple[int, Any]]) -> Batch | DlexpError:
        ids, frames = zip(*pairs, strict=True)
        if error := next((frame for frame in frames if isinstance(frame, DlexpError)), None):
            return error
        self._one_core()
        image = spdl.io.to_torch(spdl.io.convert_frames(list(frames))).permute(0, 3, 1, 2)
        if self._recipe.normalise:
            image = image.to(torch.float32, memory_format=torch.contiguous_format)
            image = image.mul_(self._gain).add_(self._bias)
        return peers.labelled(self._images, torch.tensor(ids), image)

    def batches(self, epoch: int, tasks: Tasks, tally: Tally) -> Generator[Batch, None, None]:
        options, timeout = self._options, self._work.stall_timeout_s
        # Decoding gets its own pool, since an ordered stage runs more tasks than its concurrency.
        decode, decoders = partial(self._decode, epoch), ThreadPoolExecutor(options.workers)
        pipeline = (
            PipelineBuilder()
            .add_source(tasks)
            .pipe(decode, concurrency=options.workers, executor=decoders, output_order="input")
            .aggregate(options.batch_size)
            .pipe(self._collate)
            .add_sink(options.prefetch)
            .build(num_threads=2)
        )
        with decoders, pipeline.auto_stop(timeout=timeout):
            try:
                for batch in pipeline.get_iterator(timeout=timeout):
                    if isinstance(batch, DlexpError):
                        raise batch
                    yield batch
            except TimeoutError:
                raise StallError.after(timeout, "SPDL") from None

    def close(self) -> None:
        pass
