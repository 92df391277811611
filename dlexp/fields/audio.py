"""Sound as float32, channels x samples, padded to the batch's longest."""

import io
from typing import Any

import numpy as np
import torch

from dlexp.contracts import Batch
from dlexp.errors import require
from dlexp.fields.base import Kind, Setting, as_bytes, padded
from dlexp.index import Array
from dlexp.tally import Tally

_MOST_VALUES = 1 << 28  # a gigabyte
_RATES = "batch(es) mix sample rates. Set dataset.sample_rate."
_CHANNELS = "batch(es) mix numbers of channels, so some clips have silent ones added."


class Audio(Kind):
    task_rows = 8
    sample_bytes = 1 << 20

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        require("audio", "soundfile", "soxr")
        import soundfile
        import soxr

        self._soundfile, self._soxr = soundfile, soxr

    def decode(self, value: Any) -> tuple[Array, int]:
        try:
            with self._soundfile.SoundFile(io.BytesIO(as_bytes(value))) as file:
                stored, rate = file.samplerate, self.setting.options.sample_rate or file.samplerate
                if file.frames * file.channels * max(rate / stored, 1) > _MOST_VALUES:
                    raise ValueError(f"it claims {file.frames:,} samples at {stored} Hz: over 1 GB")
                file.seek(0)  # as `soundfile.read` does, which changes an MP3's last bits
                samples = file.read(dtype="float32", always_2d=True)
        except self._soundfile.LibsndfileError as error:
            raise ValueError(error.error_string) from None
        if rate != stored:
            samples = self._soxr.resample(samples, stored, rate)
        return np.ascontiguousarray(samples.T), rate

    def collate(self, batch: Batch, tally: Tally) -> None:
        clips, rates = zip(*batch[self.name], strict=True)
        for differing, text in ((set(rates), _RATES), (set(map(len, clips)), _CHANNELS)):
            if len(differing) > 1:
                first = int(batch["id"][0])
                tally.notice(text, first, f"the one with {self.setting.place(first)}")
        samples, lengths = padded(list(clips), 0, tally)
        tally.amounts["audio_us"] += round(1e6 * (lengths / rates).sum())
        batch[self.name], batch[f"{self.name}_length"] = map(torch.from_numpy, (samples, lengths))
