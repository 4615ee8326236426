"""After every pass, the IR of a real model is valid, and its text says all of it."""

import pytest
import torch
from mixtures import WIDTH, Mixture
from models import Transformer, sentences

import apir
from apir.ir.pass_manager import Pipeline, flatten
from apir.ir.verifier import verify
from apir.passes.registry import builtin_passes


class RoundTrip(apir.Pass):
    name = "round-trip"

    def __init__(self, previous, texts):
        self.is_late, self._previous, self._texts = previous.is_late, previous.name, texts

    def run(self, module):
        if (text := str(module)) not in self._texts.values():
            try:
                verify(parsed := apir.parse(text))
            except apir.Error as error:
                pytest.fail(f"after {self._previous}: {error}")
            assert str(parsed) == text, f"after {self._previous}"
        self._texts[self._previous] = text


def with_round_trips(passes, texts):
    return Pipeline([step for each in flatten(passes) for step in (each, RoundTrip(each, texts))])


def transformer():
    return Transformer(depth=1, groups=2, per_group=1, dropout=0.1), *sentences((4, 6))


def mixture():
    return Mixture("sorted"), (torch.randn(4, 3, WIDTH),)


def convolutions():
    layers = [torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.MaxPool2d(2)]
    return torch.nn.Sequential(*layers), (torch.randn(3, 2, 6, 6),)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "mesh", "options"),
    [
        (transformer, "tp=2", {"sequence_parallel": True, "recompute": "full"}),
        (transformer, "pp=2,fsdp=2", {"microbatches": 2}),
        (mixture, "ep=2", {}),
        (convolutions, "dp=2", {}),
    ],
)
def test_in_a_training_step(build, mesh, options):
    (model, inputs), texts = build(), {}
    passes = with_round_trips(apir.default_passes(), texts)
    output = apir.compile(model, apir.Mesh.parse(mesh), passes=passes, **options)(*inputs)
    (output[0] if isinstance(output, tuple) else output).sum().backward()
    assert texts.keys() == {each.name for each in flatten(apir.default_passes())}


@pytest.mark.slow
def test_with_the_passes_for_inductor():
    (model, inputs), texts = transformer(), {}
    with_round_trips(builtin_passes(), texts).run(apir.capture(model, apir.Mesh(dp=2), *inputs))
    assert texts["fuse"] != texts["lower-to-ranks"]
