"""Models on the meta device, and the checkpoints that fill them."""

import torch
from models import Transformer
from safetensors.torch import save_file
from torch import nn

import apir


def on_meta(build=Transformer):
    with torch.device("meta"):
        return build()


def compiled(mesh, build=Transformer, **options):
    return apir.compile(on_meta(build), apir.Mesh.parse(mesh), **options)


def tensors_of(model):
    return {name: apir.full(t.detach()).clone() for name, t in (*model.named_parameters(), *model.named_buffers())}


def assert_equal(model, expected):
    torch.testing.assert_close(tensors_of(model), tensors_of(expected), rtol=0, atol=0)


def saved(model, path):
    """With each tied tensor stored once."""
    once = {id(tensor): (name, tensor.detach()) for name, tensor in model.state_dict(keep_vars=True).items()}
    save_file(dict(once.values()), path)
    return path


class TwoTowers(nn.Module):
    """Each call uses only one."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(33, 47), nn.Tanh(), nn.Linear(47, 33)).double() for _ in range(2)
        )

    def forward(self, x, which):
        return self.towers[which](x).square().mean()
