"""The processes that save or load together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

from apir.checkpoint.index import Damaged
from apir.checkpoint.parts import MODEL, Part
from apir.comm import DEFAULT_TIMEOUT, World, world_for
from apir.driver.compiled import CompiledForward, device_for
from apir.errors import Error
from apir.ir.mesh import Mesh, launched

T = TypeVar("T")


def compiled_in(model: nn.Module) -> list[CompiledForward]:
    """Outermost first."""
    return [each for module in model.modules() if isinstance(each := vars(module).get("forward"), CompiledForward)]


def home_of(forward: CompiledForward) -> tuple[World, torch.device]:
    device = device_for(forward.model, forward.mesh, forward.strategy)
    return world_for(forward.mesh, forward.strategy.timeout, device), device


class Ranks:
    """They talk as the first compiled model does. Embedded, there is one."""

    def __init__(self, parts: Sequence[Part], what: str) -> None:
        self.what, (self.rank, self.size) = what, launched() or (0, 1)
        self.forwards = [each for part in parts if part.kind == MODEL for each in compiled_in(part.thing)]
        if self.forwards:
            self.world, self.device = home_of(self.forwards[0])
            self.timeout = self.forwards[0].strategy.timeout or DEFAULT_TIMEOUT
        else:
            mesh = Mesh(dp=self.size)
            self.world, self.device, self.timeout = world_for(mesh), mesh.device, DEFAULT_TIMEOUT

    @property
    def launch(self) -> str:
        return f"{self.world.mesh} in {self.size} {'process' if self.size == 1 else 'processes'}"

    def agree(self, step: Callable[[], T], doing: str) -> list[T]:
        """Take a step on every rank and return what each gave. If it raises on any, all raise the same error."""
        result, failure, cause = None, None, None
        try:
            result = step()
        except Exception as error:
            failure, cause = (isinstance(error, Damaged), describe(error, doing)), error
        reports = self.world.gather_objects((result, failure), self.what)
        if failures := [(rank, failure) for rank, (_, failure) in enumerate(reports) if failure]:
            rank, (is_damaged, message) = failures[0]
            where = "" if len(failures) == len(reports) else f" (on rank {rank})"
            raise (Damaged if is_damaged else Error)(message + where) from cause
        return [result for result, _ in reports]


def describe(error: BaseException, doing: str) -> str:
    if isinstance(error, Error):
        return str(error) if "the checkpoint " in str(error) else f"cannot {doing}: {error}"
    cause = error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
    return f"cannot {doing}: {cause}"
