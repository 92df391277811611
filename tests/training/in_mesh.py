"""Four real ranks, of which each two hold one model. They are forks, to import only once.

Each writes what it got in each case into RANK.json.
"""

import json
import multiprocessing
import os
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import random_split

import dlexp
from dlexp.demo.servers.daemon import free_ports
from dlexp.training.huggingface import Trainer

SHUFFLED = ["sampler=shuffle", "loader.batch_size=4", "loader.workers=0"]


def opened(*words, **options):
    return dlexp.batches([*SHUFFLED, *words], **{"dataset": torch.arange(16)} | options)


def ids(*words, **options):
    try:
        with opened(*words, **options) as batches:
            return [n for batch in batches for n in batch["id"].tolist()]
    except dlexp.UsageError as error:
        return str(error)
    finally:
        dist.barrier()


def under_lightning():
    seen = []

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            seen.extend(batch["id"].tolist())
            return self.layer.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = ("logger", "enable_model_summary", "enable_progress_bar", "enable_checkpointing")
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=4, strategy=strategy, max_epochs=1, **dict.fromkeys(quiet, False)
    )
    with opened() as batches:
        trainer.fit(Module(), batches)
    return seen


def under_trainer():
    """The model only claims to be tensor-parallel: transformers shards none on CPUs."""
    model = torch.nn.Linear(1, 1)
    model._tp_size = 2
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[])
    with opened() as batches:
        trainer = Trainer(model, arguments, train_dataset=batches, to_inputs=dict)
        return [n for batch in trainer.get_train_dataloader() for n in batch["id"].tolist()]


def under_accelerate(mesh):
    """The mesh is put where accelerate keeps it: on CPUs it refuses to make one."""
    Accelerator(cpu=True).state.device_mesh = mesh
    return ids()


def gathered_by_accelerate():
    """Of 17 samples, each rank has 5, so the padding reaches into the batch before the last."""
    accelerator, found, steps = Accelerator(cpu=True, gradient_accumulation_steps=2), [], []
    with opened("loader.batch_size=2", dataset=torch.arange(17)) as batches:
        for _ in range(2):
            for batch in batches:
                with accelerator.accumulate():
                    steps.append(accelerator.sync_gradients)
                found += accelerator.gather_for_metrics(batch["id"]).tolist()
    return sorted(found), steps


def loss_under_trainer():
    class Mean(torch.nn.Linear):
        def forward(self, labels):
            return {"loss": labels.float().mean()}

    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[])
    trainer = Trainer(Mean(1, 1), arguments, to_inputs=lambda batch: {"labels": batch["data"]})
    with opened("loader.batch_size=3", dataset=torch.arange(17)) as batches:
        return trainer.evaluate(batches)["eval_loss"]


def one_rank(rank, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ |= {name: str(value) for name, value in place.items()}
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
    split = random_split(range(20), [16, 4], torch.Generator().manual_seed(rank // 2))[0]
    found = {
        "all": ids(),
        "mesh": ids(mesh=mesh),
        "part of a mesh": ids(mesh=mesh["dp_shard"]),
        "group": ids(group=mesh.get_group("dp_shard")),
        "wrong part": ids(mesh=mesh["tp"]),
        "unknown names": ids(mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))),
        "seeds": ids(f"seed={rank}", "loader.batch_size=2"),
        "seeds in order": ids(f"seed={rank}", "sampler=sequential"),
        "splits": ids("loader.batch_size=2", dataset=split),
        "lightning": under_lightning(),
        "gathered": gathered_by_accelerate(),
        "loss": loss_under_trainer(),
        "transformers": under_trainer(),
        "accelerate": under_accelerate(mesh),
    }
    Path(f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()


if __name__ == "__main__":
    fork, (port,) = multiprocessing.get_context("fork"), free_ports(1)
    ranks = [fork.Process(target=one_rank, args=(rank, port)) for rank in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 4
