"""A training job that can be struck at a chosen moment, and resumes by itself when it is started again.

As a script it takes a folder and a mesh. There, its last rank is killed once, in the middle of a save.
"""

import os
import random
import signal
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from models import Residual, Stack
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import apir
from apir.checkpoint.formats import native
from apir.comm import handshake
from apir.comm.distributed import DistributedWorld

STEPS = 8
# Each with how often it is sure to come after any step that can be chosen.
IN_TRAINING = {"row": 3, "handshake": 4, "run": 2, "update": 2}
IN_ANY_SAVE = {"write": 8, "fsync": 1}
IN_THE_COMMIT = {"fsync": 5, "replace": 1, "rename": 1, "unlink": 3}


class Fault(NamedTuple):
    """The rank is signalled before the `count`-th `event` after the step."""

    rank: int
    step: int
    event: str
    count: int
    background: bool = False
    signal: int = signal.SIGKILL

    @classmethod
    def seeded(cls, seed):
        rng = random.Random(seed)
        events = [IN_THE_COMMIT, IN_TRAINING, IN_ANY_SAVE][seed % 3]
        event, rank = rng.choice(list(events)), 0 if events is IN_THE_COMMIT else rng.randrange(2)
        return cls(rank, rng.randint(1, 5), event, rng.randint(1, events[event]), rng.random() < 0.5)


class Saboteur:
    def __init__(self, fault):
        self.fault, self.left = fault, None
        if fault is None or fault.rank != apir.Mesh().rank:
            return
        register_optimizer_step_post_hook(lambda *_: self.note("update"))
        native.zlib = type(zlib)("zlib")
        native.zlib.crc32 = self.watched("write", zlib.crc32)
        handshake.gather_records = self.watched("handshake", handshake.gather_records)
        DistributedWorld.run = self.watched("run", DistributedWorld.run)
        for name in IN_THE_COMMIT:
            setattr(os, name, self.watched(name, getattr(os, name)))

    def watched(self, event, function):
        def call(*args, **kwargs):
            self.note(event)
            return function(*args, **kwargs)

        return call

    def after_step(self, engine, logs):
        if self.fault is not None and (self.fault.rank, self.fault.step) == (apir.Mesh().rank, engine.step):
            self.left = self.fault.count

    def note(self, event):
        if self.left and event == self.fault.event:
            self.left -= 1
            if not self.left:
                os.kill(os.getpid(), self.fault.signal)


class NoisyRows:
    def __init__(self, saboteur):
        self.rows, self.saboteur = torch.randn(12, 2, 6, dtype=torch.float64), saboteur

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.saboteur.note("row")
        x, target = self.rows[index]
        return x + torch.randn_like(x) / 10, target


def run(folder, mesh, fault=None):
    """Returns the weights, the losses, and how many steps this process took."""
    torch.manual_seed(0)
    model, saboteur, taken = Stack(Residual(), nn.Dropout(0.2), nn.Linear(6, 6)), Saboteur(fault), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    engine = apir.Engine(model, F.mse_loss, optimizer, scheduler, mesh=apir.Mesh.parse(mesh), rng="exact", timeout=60)
    saver = apir.callbacks.Checkpoint(folder, every=2, keep=2, background=fault is None or fault.background)
    callbacks = [saboteur.after_step, lambda engine, logs: taken.append(engine.step), saver]
    history = engine.fit(NoisyRows(saboteur), epochs=2, batch_size=3, shuffle=True, callbacks=callbacks)
    return apir.full(dict(model.state_dict())), history["loss"], len(taken)


if __name__ == "__main__":
    # After a fork, the first thread to want PyTorch's thread pool rebuilds it without a lock, and a second one that
    # comes meanwhile aborts the process. In CUDA builds, autograd starts such threads.
    torch.set_num_threads(1)
    folder, mesh = Path(sys.argv[1]), apir.Mesh.parse(sys.argv[2])
    is_first = not any(folder.glob("checkpoints/step-*"))
    result = run(folder / "checkpoints", str(mesh), Fault(mesh.size - 1, 4, "write", 3) if is_first else None)
    torch.save((*result, os.environ["GROUP_RANK"]), folder / f"rank{mesh.rank}.pt")
