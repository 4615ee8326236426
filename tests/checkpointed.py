"""A small job with everything that a checkpoint holds."""

import random

import numpy
import torch
from models import Residual, Stack, rows
from torch import nn
from training import loss_of, snapshot

import apir


def small():
    """One weight is large enough to rest in pieces before the first call."""
    return Stack(Residual(hidden=171), nn.Dropout(0.2), Residual())


def job(mesh=None, build=small, seed=0, optimizer=torch.optim.AdamW, **options):
    torch.manual_seed(seed)
    model = build()
    if mesh is not None:
        apir.compile(model, apir.Mesh.parse(mesh), rng="exact", **options)
    made = optimizer(model.parameters(), lr=0.01, eps=1e-4)
    return {"model": model, "optimizer": made, "scheduler": torch.optim.lr_scheduler.ExponentialLR(made, 0.9)}


def advance(state, steps=1, batch=lambda: rows(5)[0]):
    """The batches come from the default generator, so a run repeats only if that was restored."""
    for _ in range(steps):
        loss_of(state["model"], batch()).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return state


def everything(state):
    optimizer = state["optimizer"].state_dict()
    return {
        "weights": snapshot(dict(state["model"].state_dict())),
        "optimizer": snapshot(optimizer["state"]),
        "rates": [group["lr"] for group in optimizer["param_groups"]],
        "epoch": state["scheduler"].last_epoch,
        "generator": torch.get_rng_state(),
    }


def draws():
    return torch.rand(()).item(), numpy.random.rand(), random.random()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def flip_a_byte(file, at=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 0x10
    file.write_bytes(data)


def data_files(path):
    return sorted(path.glob("*.distcp"))
