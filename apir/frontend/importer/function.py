"""The function `step` of a trace: its arguments and results, in order and with their roles."""

from __future__ import annotations

import itertools

import torch
from torch import fx

from apir.dialect.rules.convolution import is_channels_last
from apir.frontend.importer.attention import unify_attention
from apir.frontend.importer.ops import add_flags, refuse_assertions_after_branches
from apir.frontend.importer.regions import RegionImporter
from apir.frontend.tracing.fake_tensors import FakeArg
from apir.frontend.tracing.recorder import Geometry
from apir.frontend.tracing.trace import Trace
from apir.ir.graph import Function, Value
from apir.ir.interface import Role

_ORDER = (Role.PARAMETER, Role.BUFFER, Role.CONSTANT, Role.INPUT)


def assemble(trace: Trace, is_exact: bool, device: torch.device) -> tuple[Function, list[FakeArg]]:
    """The function, and what its leading arguments stand for."""
    importer = RegionImporter(is_exact, device)
    function, aliases = importer.function, importer.aliases
    end = trace.nodes.index(trace.end_of_forward)
    for node in trace.nodes[:end]:
        importer.add(node)
    for node in trace.outputs:
        function.add_result(aliases[node].read(), {"role": Role.OUTPUT, **_layout(aliases[node].geometry)})
    for node in (each for each in importer.arguments if "lookup" in each.meta):
        if (rows := node.meta["fake_arg"]) in trace.gradients:
            indices, attrs = node.meta["lookup"]
            function.add_result(aliases[indices].read(), {"role": Role.OUTPUT, "of": rows, **attrs})
    written = {node.meta["fake_arg"]: node for node in importer.arguments if aliases[node].writes}
    updates = written | {old: node for old, (_, _, node) in trace.rebound.items()}
    for fake_arg, node in updates.items():
        rebinds = {"rebinds": True} if fake_arg in trace.rebound else {}
        function.add_result(aliases[node].read(), {"role": Role.UPDATE, "of": fake_arg, **rebinds})
    for node in trace.nodes[end + 1 :]:
        importer.add(node)
    if importer.draws.state is not None:
        function.add_result(importer.draws.state, {"role": Role.RANDOM})
    for fake_arg, node in trace.gradients.items():
        layout = _layout(Geometry.of(fake_arg.real))
        function.add_result(aliases[node].read(), {"role": Role.GRADIENT, "of": fake_arg, **layout})
    weights = [
        x
        for node, x in importer.arguments.items()
        if getattr(node.meta.get("fake_arg"), "role", None) == Role.PARAMETER
    ]
    refuse_assertions_after_branches(function, importer.checks, weights)
    add_flags(function, importer.checks)
    if importer.may_raise:
        function.attrs["may_raise"] = True
    function.erase_dead_ops()
    unify_attention(function)
    if trace.gradients and (bounds := _checkpoint_bounds(trace.nodes[:end])):
        function.attrs["checkpoints"] = bounds

    values = {node.meta["fake_arg"]: value for node, value in importer.arguments.items() if "fake_arg" in node.meta}
    returned = [base.meta.get("fake_arg") for base, _ in trace.views.values()]
    used = [each for each, value in values.items() if value.uses]
    needed = {*trace.inputs, *updates, *trace.gradients, *returned, *used, *trace.read_ahead}
    needed.update(trace.scalars.arguments.values() if trace.scalars else ())
    fake_args = [each for role in _ORDER for each in trace.fake_args.by_fake.values() if each.role == role]
    fake_args = [each for each in fake_args if each in needed]
    function.args = _describe(fake_args, values)
    if importer.draws.source is not None and importer.draws.source.uses:
        function.args.append(importer.draws.source)
    for number, node in trace.tangents.items():
        tangent = importer.arguments[node]
        tangent.name, tangent.attrs = f"tangent{number}", {"role": Role.TANGENT, "of": number}
        function.args.append(tangent)
    numbers = {fake_arg: number for number, fake_arg in enumerate(fake_args)}
    for attrs in function.result_attrs:
        if "of" in attrs:
            attrs["of"] = numbers[attrs["of"]]
    return function, fake_args


def _layout(geometry: Geometry) -> dict[str, bool]:
    """Any other result is contiguous."""
    return {"channels_last": True} if is_channels_last(geometry.shape, geometry.stride) else {}


def _checkpoint_bounds(nodes: list[fx.Node]) -> tuple[int, ...]:
    """The first and the end origin of each outermost `torch.utils.checkpoint`."""
    origins: dict[object, list[int]] = {}
    for node in nodes:
        if (checkpoint := node.meta.get("in_checkpoint")) is not None:
            origins.setdefault(checkpoint, []).append(node.meta["location"].origin)
    return tuple(bound for each in origins.values() for bound in (min(each), max(each) + 1))


def _describe(fake_args: list[FakeArg], values: dict[FakeArg, Value]) -> list[Value]:
    unnamed = (f"constant{number}" for number in itertools.count())
    for fake_arg in fake_args:
        value = values[fake_arg]
        value.name, *others = fake_arg.names or [next(unnamed)]
        value.attrs = {"role": fake_arg.role, "name": value.name} | ({"aliases": tuple(others)} if others else {})
    return [values[fake_arg] for fake_arg in fake_args]
