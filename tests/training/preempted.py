"""A two-rank job that is killed and resumed: preempted.py TRAINER IMAGES.

Each job peeks at a batch, has a learning-rate schedule, and validates after each epoch. The final
weights go into whole.pt, and those of a job that was killed in the middle of epoch 1 and again
after that epoch's end into resumed.pt. Ranks are forks, so that the libraries are imported once.
"""

import multiprocessing
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

import dlexp
from dlexp.demo.servers.daemon import free_ports

EPOCHS, STEPS = 3, 5
"""Of 38 images on 2 ranks in batches of 4."""
VALIDATED = 11


class Job:
    """Checkpoints follow each step and each epoch. It dies on getting the batch `dies_at`."""

    def __init__(self, folder, dies_at, workers):
        self.folder, self.dies_at = Path(folder), dies_at
        self.folder.mkdir(exist_ok=True)
        config = {"dataset.path": sys.argv[2], "dataset.recipe": "train", "dataset.crop": 4}
        config |= {"sampler": "shuffle", "loader": "pipeline", "loader.batch_size": 4}
        self.batches = dlexp.batches(config | {"loader.workers": workers})
        validation = {"sampler": "sequential", "dataset.limit": VALIDATED, "loader.workers": 0}
        self.validation = dlexp.batches(config | validation)
        assert next(iter(self.batches))["image"].shape == (4, 3, 4, 4)
        torch.manual_seed(0)
        self.model = torch.nn.Linear(48, 4)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)

    def note(self, name, *values):
        with open(self.folder / f"{name}-{dist.get_rank()}", "a") as file:
            print(*values, file=file)

    def note_validated(self, batch):
        self.note("validated", *batch["id"][~self.validation.padding].tolist())

    def schedule(self, steps):
        """The rate falls to 0 in a straight line."""
        return torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 - step / steps)

    def loss(self, step, images, labels, model=None):
        if step == self.dies_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.note("steps", step, self.optimizer.param_groups[0]["lr"])
        logits = (model or self.model)(images.flatten(1))
        return torch.nn.functional.cross_entropy(logits, labels)


def lightning(job):
    import lightning

    last = job.folder / "last.ckpt"

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            return job.loss(self.global_step, batch["image"], batch["label"])

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                job.note_validated(batch)

        def predict_step(self, batch):
            job.note("predicted", *batch["id"].tolist())

        def configure_optimizers(self):
            schedule = job.schedule(self.trainer.estimated_stepping_batches)
            return [job.optimizer], [{"scheduler": schedule, "interval": "step"}]

    def saving(**when):
        names = {"filename": "last", "enable_version_counter": False}
        return lightning.pytorch.callbacks.ModelCheckpoint(job.folder, **names, **when)

    callbacks = [saving(every_n_train_steps=2), saving(save_on_train_epoch_end=True)]
    quiet = dict.fromkeys(("logger", "enable_model_summary", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=EPOCHS,
        callbacks=callbacks,
        **quiet,
    )
    trainer.fit(Module(), job.batches, job.validation, ckpt_path=last if last.exists() else None)
    trainer.predict(Module(), job.validation)


def accelerate(job):
    from accelerate import Accelerator

    accelerator, last, batches = Accelerator(cpu=True), job.folder / "last", job.batches
    schedule = job.schedule(EPOCHS * len(batches) * accelerator.num_processes)
    model, optimizer, schedule = accelerator.prepare(job.model, job.optimizer, schedule)
    accelerator.register_for_checkpointing(batches, steps := Steps())
    if last.exists():
        accelerator.load_state(last)
    for _ in range(batches.epoch, EPOCHS):
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(job.loss(steps.count, batch["image"], batch["label"], model))
            optimizer.step()
            schedule.step()
            steps.count += 1
            accelerator.save_state(last)
        for batch in job.validation:
            job.note_validated(batch)


def checkpoint(job):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    dist.init_process_group("gloo")
    model, optimizer = torch.nn.parallel.DistributedDataParallel(job.model), job.optimizer
    last, batches, steps = job.folder / "last", job.batches, Steps()

    def state():
        weights, momentum = get_state_dict(model, optimizer)
        return {"weights": weights, "momentum": momentum, "batches": batches, "steps": steps}

    if last.exists():
        dcp.load(saved := state(), checkpoint_id=last)
        parts = {"model_state_dict": saved["weights"], "optim_state_dict": saved["momentum"]}
        set_state_dict(model, optimizer, **parts)
    for _ in range(batches.epoch, EPOCHS):
        for batch in batches:
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 0.05 * (1 - steps.count / (EPOCHS * len(batches)))
            job.loss(steps.count, batch["image"], batch["label"], model).backward()
            optimizer.step()
            steps.count += 1
            dcp.save(state(), checkpoint_id=last)
        for batch in job.validation:
            job.note_validated(batch)


def transformers(job):
    from transformers import TrainingArguments

    from dlexp.training.huggingface import Trainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def forward(self, pixel_values, labels, ids):
            if self.training:
                return {"loss": job.loss(trainer.state.global_step, pixel_values, labels)}
            return {"loss": pixel_values.mean(), "ids": ids}

    def to_inputs(batch):
        return {"pixel_values": batch["image"], "labels": batch["label"], "ids": batch["id"]}

    def note_validated(prediction):
        assert prediction.label_ids.tolist() == (prediction.predictions // 10).tolist()
        if dist.get_rank() == 0:
            job.note("validated", *prediction.predictions.tolist())
        return {}

    arguments = TrainingArguments(
        str(job.folder), num_train_epochs=EPOCHS, save_steps=1, eval_strategy="epoch", use_cpu=True,
        report_to=[], disable_tqdm=True, ddp_backend="gloo",
    )  # fmt: skip
    trainer = Trainer(
        Model(), arguments, train_dataset=job.batches, eval_dataset=job.validation,
        optimizers=(job.optimizer, None), to_inputs=to_inputs, compute_metrics=note_validated,
    )  # fmt: skip
    trainer.train(resume_from_checkpoint=any(job.folder.glob("checkpoint-*")))
    assert trainer.predict(job.validation).predictions.tolist() == list(range(VALIDATED))


class Steps:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def one_rank(rank, port, folder, *options):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ |= {name: str(value) for name, value in place.items()}
    job = Job(folder, *options)
    globals()[sys.argv[1]](job)
    if rank == 0:
        torch.save(job.model.state_dict(), f"{folder}.pt")
    dist.barrier()


def launch(folder, dies_at, workers):
    fork, (port,) = multiprocessing.get_context("fork"), free_ports(1)
    ranks = [
        fork.Process(target=one_rank, args=(r, port, folder, dies_at, workers)) for r in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0 if dies_at is None else -signal.SIGKILL] * 2


if __name__ == "__main__":
    heavy = {"transformers": "dlexp.training.huggingface", "checkpoint": "torch._dynamo"}
    import_module(heavy.get(sys.argv[1], sys.argv[1]))
    launch("whole", None, 2)
    launch("resumed", STEPS + 3, 1)
    launch("resumed", 2 * STEPS, 3)
    launch("resumed", None, 2)
