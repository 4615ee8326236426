"""A profile's figures for one mesh and number of micro-batches, added up over each segment of the whole function."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from apir.analysis.dependence import role_of
from apir.cost.cluster import Cluster
from apir.ir.mesh import MICROBATCH_AXIS, Mesh
from apir.ir.module import Role
from apir.planner.outline import Outline
from apir.planner.profile import ONCE, Profile


class Activations(NamedTuple):
    """Under one level of `recompute`."""

    replaying: np.ndarray
    saved: np.ndarray
    passing: np.ndarray


class Parameters:
    """What a profile says of the parameters, whatever the sizes. One that several segments read goes with the first."""

    def __init__(self, outline: Outline, profile: Profile, reduce_dtype: torch.dtype | None) -> None:
        self.numbers = np.array(outline.parameters, int)
        self.segments = outline.readers.argmax(1)
        self.shared = np.flatnonzero(outline.readers.sum(1) > 1)
        gradients = [profile.gradients.get(number) for number in outline.parameters]
        self.is_trained = np.array([each is not None for each in gradients], bool)
        widths = np.array([profile.arguments[number].dtype.itemsize for number in outline.parameters], float)
        self.summed = self.is_trained * np.maximum(widths, 4) / widths
        """The size of a gradient while it is summed, as a multiple of its parameter's."""
        self.sent = self.summed if reduce_dtype is None else self.is_trained * reduce_dtype.itemsize / widths
        partial = [{axis.name for axis, _ in each.partials} if each else set() for each in gradients]
        names = sorted(set[str]().union(*partial) - {MICROBATCH_AXIS})
        self.is_partial = {name: np.array([name in each for each in partial], bool) for name in names}
        roles = [role_of(arg) for arg in outline.function.args]
        self.is_other = np.array([role in (Role.INPUT, Role.BUFFER, Role.CONSTANT) for role in roles], bool)


class Segments:
    def __init__(
        self, outline: Outline, profile: Profile, parameters: Parameters, mesh: Mesh, count: int, cluster: Cluster
    ) -> None:
        self.outline, self.parameters, self.microbatches = outline, parameters, count
        self.figures = figures = profile.figures(mesh, count, cluster)
        self.forward, self.backward, self.weights = (self._over_ops(row) for row in figures.seconds[:ONCE])
        self.once = self._over_ops(figures.seconds[ONCE])
        self.sent = self._over_ops(count * figures.sent[:ONCE].sum(0) + figures.sent[ONCE])
        made = figures.made[outline.tags]
        ends = [np.bincount(each + 1, made, outline.size + 1) for each in (outline.segments, outline.last_readers)]
        self.crossing = np.maximum(np.cumsum(ends[0] - ends[1]), 0)
        """What a micro-batch carries into each segment, and out of the last."""
        outputs = [figures.outputs[index] for index in outline.outputs]
        self.outputs = np.bincount(np.array(list(outline.outputs.values()), int), outputs, outline.size)

        self.pieces = pieces = figures.arguments[parameters.numbers]
        self.held, self.trained = self._over_parameters(pieces), self._over_parameters(pieces * parameters.is_trained)
        self.summed, self.tensors = (
            self._over_parameters(pieces * parameters.summed),
            self._over_parameters(1.0 * parameters.is_trained),
        )
        sent = pieces * parameters.sent
        self.partial = {name: self._over_parameters(sent * flags) for name, flags in parameters.is_partial.items()}
        self.largest = np.zeros(outline.size)
        np.maximum.at(self.largest, parameters.segments, pieces)
        self.resting = float(figures.arguments @ parameters.is_other)
        self._activations: dict[str | None, Activations] = {}

    def activations(self, level: str | None) -> Activations:
        if level not in self._activations:
            outline, figures = self.outline, self.figures
            saved, passing = figures.saved[outline.tags], figures.passing[outline.tags]
            seconds: np.ndarray = np.zeros(outline.size)
            if level is not None:
                again, kept, regions = outline.replay(level)
                seconds = np.bincount(outline.segments, figures.seconds[0][outline.tags] * again, outline.size)
                passing = passing + np.bincount(regions, saved * again)[regions]
                saved = np.maximum(saved * ~again, figures.made[outline.tags] * kept)
            most = np.zeros(outline.size)
            np.maximum.at(most, outline.segments, passing)
            self._activations[level] = Activations(seconds, np.bincount(outline.segments, saved, outline.size), most)
        return self._activations[level]

    def _over_ops(self, by_tag: np.ndarray) -> np.ndarray:
        return np.bincount(self.outline.segments, by_tag[self.outline.tags], self.outline.size)

    def _over_parameters(self, each: np.ndarray) -> np.ndarray:
        return np.bincount(self.parameters.segments, each, self.outline.size)
