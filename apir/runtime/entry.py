"""The interface of a lowered module's entry function: its arguments and results by role, and its checks of values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, Protocol

import torch

from apir.analysis.dependence import results_with, role_of
from apir.analysis.outputs import deferred_outputs
from apir.comm import World
from apir.comm.resharding import LocalShards
from apir.dialect.torch_internals import assert_all
from apir.errors import Error
from apir.frontend.graph_break import FailedCheck
from apir.ir.graph import Function
from apir.ir.interface import Role
from apir.ir.sizes import Values
from apir.runtime.deferred import Reads
from apir.runtime.executable import Executable
from apir.runtime.sparse import sparse_lookups

Results = dict[int, LocalShards]


class Demand(Protocol):
    """What the programs of one captured call share, if the first of them defers outputs."""

    reads: Reads

    def repeating(self, program: Any, outputs: frozenset[int], sizes: Values) -> EntryPoint | str:
        """A program that computes these outputs, with the random numbers of `program`. Or else why there is none."""


class EntryPoint:
    """An executable as calls see it. Arguments and results go by their numbers."""

    def __init__(
        self,
        executable: Executable,
        digest: bytes,
        feeds: Mapping[int, Set[int]],
        kept: Sequence[int],
        is_linear: bool,
        saved: Set[int],
    ) -> None:
        """`saved` are the arguments that the captured backward reads."""
        self.executable, self.module = executable, executable.module
        self.digest = digest
        """Equal on ranks that captured the same computation."""
        self.feeds = feeds
        """For each output that takes a gradient, the other outputs that are computed from it."""
        self.kept = kept
        """The parameters whose gathered copies outlive a call."""
        self.is_linear = is_linear
        """Whether the gradients for one incoming gradient can be scaled to give those for another."""

        entry = self.module.entry
        self.parameters = [index for index, arg in enumerate(entry.args) if role_of(arg) == Role.PARAMETER]
        self.parameter_types = [(entry.args[index].attrs["name"], entry.args[index].type) for index in self.parameters]
        self.random = next((index for index, arg in enumerate(entry.args) if role_of(arg) == Role.RANDOM), None)
        self.tangents = {arg.attrs["of"]: index for index, arg in enumerate(entry.args) if role_of(arg) == Role.TANGENT}
        """For each output that takes a gradient, the number of that argument."""
        self.outputs = results_with(entry, Role.OUTPUT)
        self.deferred = deferred_outputs(entry)
        remaining = self.module.options.get("tangents", self.tangents.values())
        self.dropped = {output for output, tangent in self.tangents.items() if tangent not in remaining}
        """The deferred outputs whose gradients this program cannot take."""
        self.demand: Demand | None = None
        self.updates, self.gradients = (
            {index: entry.result_attrs[index]["of"] for index in results_with(entry, role)}
            for role in (Role.UPDATE, Role.GRADIENT)
        )
        self.writes = {index: of for index, of in self.updates.items() if not entry.result_attrs[index].get("rebinds")}
        """The updates that go into their arguments' memory."""
        self.flags, self.sparse_lookups = Flags(entry), sparse_lookups(entry)
        self.copied = {index for index, number in self.updates.items() if role_of(entry.args[number]) == Role.INPUT}
        """The results that the caller only copies from."""
        given = set(range(len(entry.args))) - {self.random, *self.tangents.values(), *self.updates.values()}
        self.unread = {index for index in given if not entry.args[index].attrs.get("read_by_backward")}
        self.read_anew = given.difference(self.unread, saved)
        """The arguments that backward reads only because a pass has it compute values again."""

        self.loss: int | None = executable.run_attrs.get("loss")
        """The tangent that the next call assumes, to run backward at once."""
        self.assumed_gradient = 1.0
        self.calls = 0


class Flags:
    """The results that check values. If a check fails on any rank, every rank drops the run."""

    def __init__(self, function: Function) -> None:
        self._attrs = {index: function.result_attrs[index] for index in results_with(function, Role.CHECK)}
        is_read = any(not attrs.get("async") for attrs in self._attrs.values())
        self.may_fail = is_read or bool(function.attrs.get("may_raise"))

    def checked(self, run: Callable[[], Results], world: World, what: str) -> Results:
        """The run's results without its flags. A `GraphBreak` asks for the model's own Python in its place."""
        if not self.may_fail:
            self._first_failure(results := run())
            return results
        try:
            failure = self._first_failure(results := run())
        except Exception as error:
            # Kernels check values too, and after a failed check they may be given anything.
            self._vote(world, what, error)
            raise
        self._vote(world, what, None if failure is None else _Failed(failure))
        return results

    def _first_failure(self, results: Results) -> int | None:
        """Each rank counts for its own shards, so the program sends nothing for a flag."""
        indices, counts = [], []
        for index, attrs in self._attrs.items():
            line = attrs.get("line", "an unknown line")
            for count in results.pop(index).values():
                if attrs.get("async"):
                    assert_all(count == 0, f"a check of values fails at {line}")
                else:
                    indices.append(index)
                    counts.append(count)
        return next((i for i, count in zip(indices, torch.stack(counts).tolist() if counts else ()) if count), None)

    def _vote(self, world: World, what: str, error: Exception | None) -> None:
        """It raises what all ranks have to raise, unless that is each one's own error."""
        failed = error is not None
        try:
            reply = world.handshake(f"the checks of {what}", fingerprint=int(failed), payload=bytes([failed]))
        except Error:
            if error is None:
                raise
            raise error from error.__cause__
        if not failed and not reply.differing:
            return
        verdicts = world.gather_objects(error and _verdict(error), f"the checks of {what}")
        if fatal := [text for kind, text in filter(None, verdicts) if kind == "fatal"]:
            if error is None:
                raise Error(f"{what} failed on another rank: {fatal[0]}")
        elif flags := [index for kind, index in filter(None, verdicts) if kind == "flag"]:
            # What follows the first may have been computed on the wrong side of a branch.
            attrs = self._attrs[min(flags)]
            found = "the branch goes the other way" if "branch" in attrs else "a check of values fails"
            failure = FailedCheck(f"found that {found} at {attrs.get('line', 'an unknown line')}")
            failure.branch = attrs.get("branch")
            raise failure
        elif reasons := sorted(text for kind, text in filter(None, verdicts) if kind == "kernel"):
            raise FailedCheck(reasons[0])
        elif error is None:
            raise Error(f"{what} failed on another rank: {next(filter(None, verdicts))[1]}")


class _Failed(Exception):
    """Its argument is the number of a rank's first flag that has failed."""


def _verdict(error: Exception) -> tuple[str, Any]:
    """apir's own errors mostly say that a peer has raised. Eager fallback would not get round a lack of memory."""
    if isinstance(error, _Failed):
        return "flag", error.args[0]
    text = f"{type(error).__name__}: {error}".splitlines()[0]
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return "fatal", text
    return ("echo", text) if isinstance(error, Error) else ("kernel", f"found that an op raises {text}")
