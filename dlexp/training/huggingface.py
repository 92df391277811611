"""Hugging Face's `Trainer`, with `dlexp.batches` as its `train_dataset`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers

from dlexp.contracts import OWN_DATA, Batch
from dlexp.errors import UsageError
from dlexp.training.loader import Batches

_SAVED_AS = "dlexp.batches"


def usual_inputs(batch: Batch) -> Mapping[str, Any]:
    """Return the arguments of a Hugging Face model that a batch stands for."""
    if isinstance(inputs := batch.get(OWN_DATA, batch.get("columns")), Mapping):
        return inputs
    if "image" in batch and "label" in batch:
        return {"pixel_values": batch["image"], "labels": batch["label"]}
    if OWN_DATA in batch:
        raise UsageError("Your batches are no dicts. Give Trainer to_inputs=, which makes them so.")
    return {name: value for name, value in batch.items() if name != "id"}


class Trainer(transformers.Trainer):
    """Saves the batches' position in each checkpoint's trainer_state.json, and resumes from it.

    `to_inputs` turns a batch into the model's keyword arguments.
    """

    def __init__(
        self,
        *arguments: Any,
        to_inputs: Callable[[Batch], Mapping[str, Any]] = usual_inputs,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        batches: Any = self.train_dataset
        if not isinstance(batches, Batches):
            raise UsageError("This Trainer takes train_dataset=dlexp.batches(...).")
        if isinstance(self.eval_dataset, Batches):
            raise UsageError("Trainer would count padded rows twice. Evaluate on a plain Dataset.")
        self._batches, self._to_inputs = batches, to_inputs
        # Trainer derives its logged sample counts from this.
        self.args.per_device_train_batch_size = self._train_batch_size = batches.batch_size
        self.add_callback(_KeepPosition(batches))

    def get_train_dataloader(self) -> Any:
        return _Inputs(self._batches, self._to_inputs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip nothing: the batches have their position, or say here why they have none."""
        if _SAVED_AS not in (self.state.stateful_callbacks or ()):
            self._batches.state_dict()
            raise UsageError(
                "This checkpoint was not saved by dlexp's Trainer, and has no position in its "
                "epoch. To start that epoch again, set ignore_data_skip=True."
            )
        return dataloader

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _Inputs):
            return self._batches.num_samples or 0
        return super().num_examples(dataloader)


class _Inputs:
    def __init__(self, batches: Batches, to_inputs: Callable[[Batch], Mapping[str, Any]]) -> None:
        self._batches, self._to_inputs = batches, to_inputs
        self.set_epoch = batches.set_epoch

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return map(self._to_inputs, self._batches)


class _KeepPosition(transformers.TrainerCallback):
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        saved = state.stateful_callbacks.get(_SAVED_AS)
        if saved and not args.ignore_data_skip:
            self._batches.load_state_dict(saved)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if hasattr(self._batches, "state_dict"):
            state.stateful_callbacks[_SAVED_AS] = self._batches.state_dict()
