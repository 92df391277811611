"""Lightning's own ways with a loader, on one rank. test_trainers.py has two ranks."""

from pathlib import Path

import pytest
import torch

import dlexp

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def batches_of(rows, *words, **options):
    words = ["loader.workers=0", "loader.batch_size=2", *words]
    return dlexp.batches(words, dataset=torch.arange(rows), **options)


def trainer_and_module(estimates=False, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen, self.evaluated = torch.nn.Linear(1, 1), [], []

        def training_step(self, batch):
            parts = batch if isinstance(batch, list) else [batch]
            self.seen.append([part["id"].tolist() for part in parts])
            return self.layer.weight.sum()

        def validation_step(self, batch):
            self.evaluated += batch["id"].tolist()

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = dict.fromkeys(("logger", "enable_model_summary", "enable_progress_bar"), False)
    return lightning.Trainer(accelerator="cpu", **quiet, **options), Module()


def fit(saving=None, checkpoint=None, steps_per_epoch=None, validates=False, beside=0, **options):
    """Return the ids of each training batch. Checkpoints are named by their step."""
    from lightning.pytorch.callbacks import ModelCheckpoint

    callbacks = [ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving)] if saving else []
    trainer, module = trainer_and_module(
        callbacks=callbacks, enable_checkpointing=bool(saving), **options
    )
    with (
        batches_of(8, "sampler=shuffle", steps_per_epoch=steps_per_epoch) as training,
        batches_of(6) as validation,
    ):
        if beside:
            training = [training, batches_of(beside, "sampler=shuffle")]
        trainer.fit(module, training, validation if validates else None, ckpt_path=checkpoint)
    return module.seen


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_every_sample_is_evaluated(stage):
    trainer, module = trainer_and_module()
    with batches_of(7) as batches:
        getattr(trainer, stage)(module, batches)
    assert module.evaluated == list(range(7))


EACH_STEP = {"every_n_train_steps": 1}
EACH_EPOCH = {"save_on_train_epoch_end": True}
EACH_VALIDATION = {"save_on_train_epoch_end": False}


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        (EACH_STEP, {"max_epochs": 3}),
        (EACH_STEP, {"max_steps": 10, "validates": True}),
        (EACH_STEP, {"max_epochs": 3, "limit_train_batches": 3}),
        (EACH_STEP, {"max_epochs": 3, "steps_per_epoch": 3, "validates": True}),
        (EACH_EPOCH, {"max_epochs": 3, "validates": True}),
        (EACH_STEP, {"max_epochs": 2, "beside": 12}),
        (EACH_EPOCH, {"max_steps": 15, "beside": 10}),
        (EACH_EPOCH, {"max_steps": 12}),
        (EACH_EPOCH, {"max_steps": 9, "limit_train_batches": 3}),
        (EACH_VALIDATION, {"max_epochs": 3, "validates": True}),
        (EACH_VALIDATION, {"max_epochs": 3, "validates": True, "val_check_interval": 2}),
        (EACH_VALIDATION, {"max_epochs": 3, "validates": True, "limit_train_batches": 3}),
        (EACH_VALIDATION, {"max_steps": 12, "validates": True, "val_check_interval": 3,
                           "check_val_every_n_epoch": None}),
    ],
    ids=str,
)  # fmt: skip
def test_every_checkpoint_resumes_with_the_very_batches(saving, options, caplog):
    whole = fit(saving, **options)
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in Path("saved").iterdir()}
    assert len(checkpoints) > 1
    for step in sorted(checkpoints)[:-1]:
        rest = fit(None, checkpoints[step], estimates=step % 3 != 2, **options)
        assert rest == whole[step:], step
    assert "is not used" not in caplog.text


@pytest.mark.parametrize("saving", [EACH_STEP, EACH_EPOCH], ids=str)
def test_a_run_that_max_steps_ended_in_mid_epoch_is_extended(saving):
    whole = fit(max_steps=14)
    start = fit(saving, max_steps=6)
    middle = fit(saving, "saved/step=6.ckpt", max_steps=11)
    assert start + middle + fit(None, "saved/step=11.ckpt", max_steps=14) == whole


def test_a_run_that_is_resumed_from_each_epoch_end_in_turn():
    whole = fit(max_steps=16)
    seen = fit(EACH_EPOCH, max_steps=4)
    for step in (4, 8, 12):
        seen += fit(EACH_EPOCH, f"saved/step={step}.ckpt", max_steps=step + 4)
    assert seen == whole
