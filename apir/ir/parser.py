"""Reading the text form of the IR: the inverse of the printer. The text is data, and nothing in it is evaluated."""

from __future__ import annotations

import re
from contextlib import nullcontext
from typing import Any, cast

from lark import Token

from apir.errors import Error
from apir.ir.builder import Builder
from apir.ir.definition import Attrs, lookup
from apir.ir.graph import MAX_REGION_DEPTH, Function, Location, Op, TextLocation, Value
from apir.ir.interface import FunctionAttrs, Options, Role, check_attrs, check_options, check_value
from apir.ir.mesh import MAX_MICROBATCHES, MAX_RANKS, MICROBATCH_AXIS, Mesh
from apir.ir.module import Module
from apir.ir.printer import print_attr
from apir.ir.syntax import LiteralReader, Source
from apir.ir.verifier import VerifyError, verify

_RUNS_ON_EVERY_STAGE = "pipe.run"


def parse(text: str, filename: str = "<text>", mesh: Mesh | None = None) -> Module:
    """The module that the text describes, verified. `mesh` serves for text that has no `mesh` line."""
    if not isinstance(text, str):
        raise Error(f"apir.parse takes the IR's text, not a {type(text).__name__}")
    source = Source(text, filename)
    return _ModuleReader(source, Module(mesh or Mesh(), Function(""))).read(source.tree(), mesh)


class _ModuleReader(LiteralReader):
    def read(self, tree: Any, mesh: Mesh | None) -> Module:
        self._written: dict[Op, Token] = {}
        self._values: dict[str, Value] = {}
        self._device, self._depth = "cpu", 0
        self.module.functions.clear()
        for section in tree.children:
            match section.data, section.children:
                case "version", [number]:
                    self.count(number)
                case "mesh", axes:
                    self._mesh(axes)
                    if mesh not in (None, self.module.mesh):
                        raise self.source.error(section, f"this text is for {self.module.mesh!r}, not for {mesh!r}")
                case "device", [name]:
                    self._device = self.string(name)
                    if not re.fullmatch(r"[a-z]+(:[0-9]+)?", self._device):
                        raise self.source.error(name, 'a device is written like "cpu" or "cuda:0"')
                case "sizes", parts:
                    self.declare_sizes(*parts)
                case "options", [attrs]:
                    self.module.options = cast(Options, self.attrs(attrs))
                    self.at(section, check_options, self.module.options)
                case "guarantees", [facts]:
                    self.module.guarantees = list(self.value(facts, facts))
                    if not all(isinstance(fact, str) for fact in self.module.guarantees):
                        raise self.source.error(facts, "each guarantee is a string")
                case "function", parts:
                    self.module.functions.append(self._function(*parts))
        self.check_sizes()
        if runs := [op for op in self.module.entry.ops if op.name == _RUNS_ON_EVERY_STAGE]:
            self.at(self._written[runs[0]], _check_schedule, self.module, runs[0])
            for function, section in zip(self.module.functions[:0:-1], reversed(tree.children)):
                self.at(section, _check_wiring, self.module, function)
        try:
            verify(self.module)
        except VerifyError as error:
            raise self.source.error(self._written[error.op], f"{error.op.name}: {error.problem}") from None
        return self.module

    def _mesh(self, axes: list[Any]) -> None:
        sizes: dict[str, int] = {}
        self.module.mesh = Mesh()
        for name, size in (axis.children for axis in axes):
            if name in sizes:
                raise self.source.error(name, f"the mesh names the axis {name} twice")
            sizes[str(name)] = self.count(size)
            limit = MAX_MICROBATCHES if name == MICROBATCH_AXIS else MAX_RANKS
            if not 1 <= sizes[name] <= limit:
                raise self.source.error(size, f"the size of this axis is from 1 to {limit}")
            self.module.mesh = self.at(name, Mesh, **{k: v for k, v in sizes.items() if k != MICROBATCH_AXIS})
        self.module.microbatches = sizes.get(MICROBATCH_AXIS, 1)

    def _function(self, symbol: Token, args: Any, attrs: Any, body: Any, returned: Any) -> Function:
        name = self.string(symbol) if symbol.type == "STRING" else symbol[1:]
        if any(other.name == name for other in self.module.functions):
            raise self.source.error(symbol, f"there is a function called {name!r} already")
        function = Function(name, self.attrs(attrs), self._device)
        self.at(attrs, check_attrs, function.attrs, FunctionAttrs)
        if "at" in function.attrs:
            self.at(attrs, self._check_coordinates, function.attrs["at"])
        return self._fill(function, args, body, returned)

    def _region(self, outer: Function, name: Token, args: Any, body: Any, returned: Any) -> Function:
        if self._depth == MAX_REGION_DEPTH:
            raise self.source.error(name, f"regions nest at most {MAX_REGION_DEPTH} deep")
        region = Function(str(name), {"at": outer.attrs["at"]} if "at" in outer.attrs else {}, self._device)
        values, self._depth = self._values, self._depth + 1
        self._fill(region, args, body, returned)
        self._values, self._depth = values, self._depth - 1
        return region

    def _fill(self, function: Function, args: Any, body: Any, returned: Any) -> Function:
        self._values = {}
        for token, written, own_attrs in (arg.children for arg in args.children):
            self._define(token, function.add_arg(self.type(written), attrs=self._value_attrs(own_attrs)))
        builder = Builder(function)
        with self.table.not_recording() if "at" in function.attrs else nullcontext():
            for op in body.children:
                self._op(builder, op)
        if returned is None:
            for value in [result for op in function.ops for result in op.results if not result.uses]:
                function.add_result(value)
        else:
            for token, own_attrs in (result.children for result in returned.children):
                function.add_result(self._use(token), self._value_attrs(own_attrs))
                if not self._depth:
                    self.at(token, _check_result, function, function.results[-1], function.result_attrs[-1])
        for written, arg in zip(args.children, () if self._depth else function.args):
            self.at(written, check_value, function, "argument", arg, arg.attrs)
        return function

    def _value_attrs(self, tree: Any) -> dict[str, Any]:
        attrs = self.attrs(tree)
        return attrs | {"role": Role(attrs["role"])} if attrs.get("role") in list(Role) else attrs

    def _check_coordinates(self, at: Any) -> None:
        match at:
            case tuple() if all(isinstance(pair, tuple) and tuple(map(type, pair)) == (str, int) for pair in at):
                for name, index in at:
                    size = self.module.microbatches if name == MICROBATCH_AXIS else self.module.axis(name).size
                    if not 0 <= index < size:
                        raise Error(f"the axis {name} has no index {index}")
                if missing := set(self.module.mesh) - dict(at).keys():
                    raise Error(f"the attribute 'at' lacks the axis {min(missing)}")
            case _:
                raise Error('the attribute \'at\' lists axes and indices, as in [["dp", 0], ["tp", 1]]')

    def _op(self, builder: Builder, tree: Any) -> None:
        results, name, operands, attrs, tail, backward, loc, *regions = tree.children
        taken = [self._use(token) for token in operands.children] if operands else []
        attrs = self.attrs(attrs)
        for key, *parts in (region.children for region in regions):
            if key in attrs or key not in self.at(name, lookup, str(name))[0].regions:
                raise self.source.error(key, f"{name} takes no {'second ' * (key in attrs)}region called {str(key)!r}")
            attrs[str(key)] = self._region(builder.function, key, *parts)
        written = tail.children if tail and tail.data == "types" else []
        types = [self.type(each) for each in written]
        stages = types[0].stages if types else self.stages(tail)
        builder.stages, builder.is_backward = None if name == _RUNS_ON_EVERY_STAGE else stages, bool(backward)
        op = self.at(name, builder.create, str(name), taken, attrs)
        op.location = self._location(*loc.children) if loc else TextLocation(self.source.filename, name.line or 0)
        self._written[op] = name
        if op.definition.uses_generator(op.operands, op.attrs):
            raise self.source.error(name, f"{name} draws from the global generator; write it as rng.fill or rng.call")

        tokens, count = results.children if results else [], len(op.results)
        for listed, what in ((tokens, "names"), (types or op.results, "types")):
            if len(listed) != count:
                raise self.source.error(name, f"{name} has {count} results, but {len(listed)} {what} for them")
        for node, given, inferred in zip(written, types, op.result_types):
            if given != inferred:
                raise self.source.error(node, f"{name} gives {inferred} here, not {given}")
        for token, value in zip(tokens, op.results):
            self._define(token, value)

    def _location(self, file: Token, line: Token, *rest: Token) -> Location:
        module, op = (*map(self.string, rest[:2]), "", "")[:2]
        origin = self.number(rest[2]) if rest[2:] else None
        if isinstance(origin, float):
            raise self.source.error(rest[2], "expected a whole number")
        return Location(self.string(file), self.count(line), module, op, origin)

    def _define(self, token: Token, value: Value) -> None:
        if self._values.setdefault(str(token), value) is not value:
            raise self.source.error(token, f"{token} is defined twice")
        value.name = None if token[1:].isdigit() else token[1:]

    def _use(self, token: Token) -> Value:
        if token not in self._values:
            raise self.source.error(token, f"{token} is not defined before this use")
        return self._values[token]


def _check_result(function: Function, value: Value, attrs: Attrs) -> None:
    check_value(function, "result", value, attrs)
    is_backward = value.producer is not None and value.producer.is_backward
    if is_backward and attrs.get("role") != Role.GRADIENT and "phase" not in function.attrs:
        raise Error('a backward op computes this result, so it needs {role = "gradient", of = ...}')


def _check_wiring(module: Module, function: Function) -> None:
    """A stage's or a rank's function says when it runs, and reads only what the call or another function provides."""
    needed = {"phase", "rank", "microbatches", "at"} if "rank" in function.attrs else {"phase", "stage"}
    if missing := needed - function.attrs.keys():
        raise Error(f"once the pipeline is split, @{function.name} needs the attribute {min(missing)!r}")
    owner = "rank" if "rank" in needed else "stage"
    peers = [other for other in module.functions if other.attrs.get(owner) == function.attrs[owner]]
    provided = {_storage(attrs) for other in peers for attrs in other.result_attrs}
    provided |= {("slot", f"arg{index}") for index in range(len(module.entry.args))}
    for kind, name in (_storage(arg.attrs) for arg in function.args):
        if (kind, name) not in provided:
            raise Error(f"@{function.name} reads {kind} = {print_attr(name)}, which nothing provides")


def _check_schedule(module: Module, run: Op) -> None:
    """Its order is checked when it runs."""
    steps = {f"{letter}{index}" for letter in "FB" for index in range(module.microbatches)}
    rows = [{str(step).partition("@")[0] for step in row} for row in run.attrs["schedule"] if type(row) is tuple]
    if len(rows) != module.stage_count or any({step for step in row if step[:1] != "W"} != steps for row in rows):
        raise Error('a schedule has a row for each stage, with "F0", "B0" and so on once for each micro-batch')


def _storage(attrs: Attrs) -> tuple[str, str | None]:
    return ("saved", attrs["saved"]) if "saved" in attrs else ("slot", attrs.get("slot"))
