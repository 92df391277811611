"""The kind `audio`: float32 clips, padded to the batch's longest, with their lengths and rates."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dlexp.contracts import Batch
from dlexp.errors import DlexpError, Unsupported, require
from dlexp.fields.base import Kind, Setting, as_bytes, padded
from dlexp.index import Array
from dlexp.tally import Tally

if TYPE_CHECKING:
    from dlexp.fields.sound import Sound

_OTHER_RATE = (
    "clip(s) have another rate than the first clip, so the batches mix sample rates. Set "
    "dataset.sample_rate to resample them all."
)
_FEWER_CHANNELS = (
    "clip(s) have fewer channels than others in their batch, and get silent ones added. Set "
    "dataset.channels=1 to mix them all down."
)


class Audio(Kind):
    """Gives `NAME` as (batch, channels, samples), and `NAME_length` and `NAME_rate` for each clip.

    A format can declare a field's defaults for `dataset.sample_rate` and `dataset.channels`, as in
    `facts["declared"] = {"audio": {"sample_rate": 16000, "channels": 1}}`.
    """

    further_columns = ("_length", "_rate")
    keeps_decoded = True
    task_rows = 8
    sample_bytes = 1 << 20
    size_varies = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        require("audio", "soundfile", "soxr", "av")
        import soxr

        from dlexp.fields import sound

        self._soxr, self._sound = soxr, sound
        options, declared = setting.options, self.declared
        self._rate: int | None = options.sample_rate or declared.get("sample_rate")
        self._channels: int | None = options.channels or declared.get("channels")
        self._limits = sound.Limits(options.max_seconds, options.max_clip_mb)
        self._first_rate: int | None = None

    def decode(self, value: Any) -> "Sound":
        if isinstance(value, dict) and {"array", "sampling_rate"} <= value.keys():
            samples, rate, notices = self._already_decoded(value)
        else:
            samples, rate, notices = self._sound.decode_sound(bytes(as_bytes(value)), self._limits)
        if len(samples) >= (wanted := self._limits.wanted(rate)):
            samples = samples[: int(wanted) - 1]
            notices += (f"clip(s) are cut at dataset.max_seconds={self._limits.seconds:g}.",)
        new_rate, channels = self._rate or rate, self._channels or samples.shape[1]
        self._limits.check(len(samples) * new_rate / rate, channels, new_rate)
        samples = _with_channels(samples, channels)
        if new_rate != rate:
            samples = self._soxr.resample(samples, rate, new_rate)
        return self._sound.Sound(samples, new_rate, notices)

    def _already_decoded(self, value: dict[str, Any]) -> "Sound":
        """Convert a dict of decoded samples, as `datasets` saves for audio after a `map`."""
        samples, rate = np.array(value["array"], np.float32, ndmin=2), value["sampling_rate"]
        if value["array"] is None or samples.ndim > 2 or not isinstance(rate, int) or rate < 1:
            raise ValueError("its array and sampling_rate describe no sound")
        return self._sound.Sound(samples.T, rate)

    def collate(self, batch: Batch, tally: Tally) -> None:
        sounds, ids = batch[self.name], batch["id"].tolist()
        self._check_padding(sounds, ids)
        self._tell(sounds, ids, tally)
        samples, lengths = padded([sound.samples.T for sound in sounds], 0, tally)
        rates = np.array([sound.rate for sound in sounds], np.int64)
        tally.amounts["audio_us"] += round(1e6 * (lengths / rates).sum())
        batch[self.name] = torch.from_numpy(samples)
        batch[f"{self.name}_length"] = torch.from_numpy(lengths)
        # A stored field of this name takes precedence.
        batch.setdefault(f"{self.name}_rate", torch.from_numpy(rates))

    def _check_padding(self, sounds: list["Sound"], ids: list[int]) -> None:
        lengths, channels = zip(*(sound.samples.shape for sound in sounds), strict=True)
        real_values = sum(sound.samples.size for sound in sounds)
        padding_mb = 4 * (len(sounds) * max(lengths) * max(channels) - real_values) / 1e6
        limit_mb = self.setting.options.max_padding_mb
        if limit_mb is not None and padding_mb > limit_mb:
            longest = lengths.index(max(lengths))
            raise DlexpError(
                f"{self.name} of {self.setting.place(ids[longest])} lasts "
                f"{lengths[longest] / sounds[longest].rate:,.0f} s. Padding the other clips of its "
                f"batch to that length would take {padding_mb:,.0f} MB, over "
                f"dataset.max_padding_mb={limit_mb:g}. Cut long clips with dataset.max_seconds, "
                "lower loader.batch_size, or raise the limit."
            )

    def _tell(self, sounds: list["Sound"], ids: list[int], tally: Tally) -> None:
        self._first_rate = self._first_rate or sounds[0].rate
        most_channels = max(sound.samples.shape[1] for sound in sounds)
        for sound, sample in zip(sounds, ids, strict=True):
            notices = list(sound.notices)
            if sound.rate != self._first_rate:
                notices.append(_OTHER_RATE)
            if sound.samples.shape[1] < most_channels:
                notices.append(_FEWER_CHANNELS)
            for text in notices:
                tally.notice(text, sample, self.setting.place(sample))


def _with_channels(samples: Array, channels: int) -> Array:
    """Mix down to mono by the mean, or copy mono into several channels."""
    stored = samples.shape[1]
    if stored == channels:
        return samples
    if channels == 1:
        mono: Array = samples.mean(axis=1, keepdims=True)
        return mono
    if stored == 1:
        return samples.repeat(channels, axis=1)
    raise Unsupported(
        f"it has {stored} channels, and dlexp cannot make {channels} of them. Set "
        "dataset.channels=1 to mix down"
    )
