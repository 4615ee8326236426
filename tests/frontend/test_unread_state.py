"""An attribute that the model's Python does not read compiles nothing. However it is read, it is guarded."""

import copy
import dataclasses
import inspect
import operator
import pickle

import pytest
import torch
from captured import Apply, Twins, rows
from torch import nn

import apir

NAME = "sc" + "ale".upper().lower()


@dataclasses.dataclass
class Settings:
    scale: str = "2"
    history: list = dataclasses.field(default_factory=list)


class Mapped(Settings):
    def __getattribute__(self, name):
        return super().__getattribute__(NAME if name == "alias" else name)


def test_what_is_not_read_compiles_nothing():
    members = {"rewards": [], "settings": Settings(), "steps": 0}
    twins = Twins(Apply(lambda self, x: self.linear(x) * int(self.settings.scale) + self.offsets[0], **members))
    for step in range(4):
        offset = rows(6)
        for model in twins:
            model.rewards.append({"step": step, "reward": torch.tensor(step)})
            model.settings.history.append(object())
            model.steps, model.linear.note, model.offsets = step, str(step), [offset]
            setattr(model, f"new{step}", [step])
        twins.call(rows())
    assert twins.compilations == 1
    assert "__getattribute__" not in {*vars(nn.Module), *vars(Settings)}


def matched(owner):
    match owner:
        case Settings(scale) | nn.Module(scale=scale):
            return scale


directly = object.__getattribute__
READS = {
    "getattr": lambda owner: getattr(owner, NAME),
    "getattr of __dict__": lambda owner: getattr(owner, "__" + "dict__".upper().lower())[NAME],
    "attrgetter": lambda owner: operator.attrgetter(NAME)(owner),
    "format": lambda owner: ("{0." + NAME + "}").format(owner),
    "vars": lambda owner: vars(owner)[NAME],
    "copy": lambda owner: copy.copy(owner).__dict__[NAME],
    "pickle": lambda owner: 2 + (b"\x013" in pickle.dumps(owner)),
    "match": matched,
    "object's": lambda owner: object.__getattribute__(owner, NAME),
    "object's under another name": lambda owner: directly(owner, NAME),
    "getattr_static": lambda owner: inspect.getattr_static(owner, NAME),
}


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize("name", READS)
def test_every_way_to_read_is_guarded(name):
    read, layer = READS[name], nn.Identity()
    layer.scale = "2"
    model = Apply(
        lambda self, x: x * int(read(self.settings)) * int(read(self.layer)), settings=Settings(), layer=layer
    )
    model, x = apir.compile(model, apir.Mesh(dp=1)), torch.ones(1)
    assert model(x).item() == 4
    model.settings.scale = "3"
    assert model(x).item() == 6
    layer.scale = "3"
    assert model(x).item() == 9


def test_a_class_that_maps_names_itself():
    model = apir.compile(Apply(lambda self, x: x * int(self.settings.alias), settings=Mapped()), apir.Mesh(dp=1))
    for model.settings.scale in "23":
        assert model(torch.ones(1)).item() == int(model.settings.scale)


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_write_of_the_value_that_was_there_is_not_lost(is_computed):
    def literal(self, x):
        self.scale = self.settings.scale = "2"
        return x

    def computed(self, x):
        setattr(self, NAME, "2")
        setattr(self.settings, NAME, "2")
        return x

    model = apir.compile(Apply(computed if is_computed else literal, settings=Settings(), scale="2"), apir.Mesh(dp=1))
    model(rows())
    for owner in (model, model.settings):
        owner.scale = "3"
        model(rows())
        assert owner.scale == "2"


def test_programs_that_read_different_attributes():
    def forward(self, x):
        return self.linear(x) * int(self.first if self.training else self.second)

    twins = Twins(Apply(forward, first="1", second="2"))
    for is_training, first, second in [(1, 1, 2), (0, 3, 2), (1, 1, 5), (0, 7, 2), (1, 4, 2)]:
        for model in twins:
            model.train(bool(is_training))
            model.first, model.second = str(first), str(second)
        twins.call(rows())
    assert twins.compilations == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.held, "data", torch.ones(2, 1, 6)),
        lambda model: setattr(model.held, "data", torch.ones(6, 6).cumsum(0).t()),
        lambda model: model.w.requires_grad_(False),
        lambda model: model.linear.register_parameter("bias", None),
        lambda model: setattr(model.act, "__class__", nn.Sigmoid),
        lambda model: model.scales.append("3"),
        lambda model: vars(model.settings).update(scale="3"),
    ],
)
def test_a_change_after_many_calls_without_one(change):
    def forward(self, x):
        scale = int(self.settings.scale) * int(self.scales[-1]) * self.held.stride(0)
        return self.act(self.linear(x)) * self.w * self.held.sum() * scale

    twins = Twins(Apply(forward, held=torch.ones(6, 6), act=nn.Tanh(), scales=["2"], settings=Settings()))
    for _ in range(3):
        twins.call(rows())
    for model in twins:
        change(model)
    twins.call(rows())
    assert twins.compilations == 2
