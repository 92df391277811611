"""One rank of a real trainer, under torchrun: in_trainer.py lightning|accelerate TABLE BAD_TABLE.

For each way of loading, it writes the ids of each epoch into WAY-RANK.json.
"""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import dlexp

EPOCHS = 2


def ways(stack, table, bad_table):
    def batches(path, *more):
        words = ["dataset=parquet", f"dataset.path={path}", "loader=pipeline", "sampler=shuffle"]
        return stack.enter_context(dlexp.batches([*words, "loader.batch_size=4", *more]))

    rows = [{"id": n} for n in range(48)]
    return {
        "plain": lambda: DataLoader(rows, 4, shuffle=True),
        "watch": lambda: dlexp.watch(DataLoader(rows, 4, shuffle=True)),
        "batches": lambda: batches(table),
        "skipping": lambda: batches(bad_table, "on_error=skip"),
    }


def lightning(loader):
    import lightning

    seen = [[] for _ in range(EPOCHS)]

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            seen[self.current_epoch].append(batch["id"].tolist())
            return self.layer(batch["id"].float()[:, None]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, **quiet
    )
    trainer.fit(Model(), loader)
    return seen


def accelerate(loader, watch_after=False):
    from accelerate import Accelerator

    accelerator, model, seen = Accelerator(cpu=True), torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    loader = dlexp.watch(loader) if watch_after else loader
    for _ in range(EPOCHS):
        seen.append([])
        for batch in loader:
            seen[-1].append(batch["id"].tolist())
            accelerator.backward(model(batch["id"].float()[:, None]).mean())
            optimizer.step()
    assert not watch_after or [one.batches for one in loader.passes] == [6] * EPOCHS
    return seen


if __name__ == "__main__":
    train = {"lightning": lightning, "accelerate": accelerate}[sys.argv[1]]
    with ExitStack() as stack:
        makers = ways(stack, *sys.argv[2:])
        for way, make in makers.items():
            torch.manual_seed(0)
            loader = make()
            found = {"epochs": train(loader), "next_draw": torch.rand(()).item()}
            found["timed"] = len(getattr(loader, "passes", ()))
            found["skipped"] = len(getattr(loader, "skipped", ()))
            Path(f"{way}-{os.environ['RANK']}.json").write_text(json.dumps(found))
        if train is accelerate:
            accelerate(makers["plain"](), watch_after=True)
    torch.distributed.barrier()
