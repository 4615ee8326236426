"""What a model's traces and runs have shown of the values that its Python reads. It is the same on all ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from apir.frontend.graph_break import FailedCheck, GraphBreak
from apir.ir.graph import Location

MAX_COMPILES = 7
"""For other values than those of the first call. Past that, other values are a graph break."""
MAX_DROPPED_RUNS = 8
RUNS_PER_DROPPED_RUN = 4
"""So many runs that count make up for one that is dropped."""


class Site(NamedTuple):
    """Tells one read of a call from the others."""

    line: Location
    which: Hashable
    is_of_values: bool = False
    """Or else of a shape."""


@dataclass(eq=False)
class Branch:
    """A branch on a value that only the program can compute, after certain answers at the branches before it."""

    line: Location
    expected: bool
    is_guess: bool = True
    dead_end: bool | None = None
    """The answer after which the model raises, or has a graph break."""
    following: dict[tuple[bool, Location], Branch] = field(default_factory=dict)


Path = Sequence[tuple[Branch, bool]]


class History:
    def __init__(self) -> None:
        self._numbers: dict[Site, tuple[Any, ...]] = {}
        self.varying: dict[Site, set[int]] = {}
        """The places among a read's numbers that have changed."""
        self.static: set[Site] = set()
        """Those for which no symbols, or no function that runs ahead, can stand."""
        self.static_for_now: set[Site] = set()
        """Those whose symbols have failed in this compile. That may be an accident of their values."""
        self.failures: Counter[tuple[Site, bool]] = Counter()
        """In a row, by whether the inputs had symbols too. A size that follows theirs can be one only then."""
        self.symbols: Any = None
        """The `DynamicShapes` of the last capture, if it has symbols for values."""
        self.symbol_sites: dict[str, Site] = {}
        self.path: list[tuple[Branch, bool]] = []
        """That of the last trace."""
        self.turned: Branch | None = None
        """Where the run that has just been dropped went wrong."""
        self.unpredictable: Location | None = None
        self._first = Branch(Location(), True)
        self._by_line: dict[tuple[str, int], bool] = {}
        self._paths: set[Hashable] = set()
        self._compiles, self._dropped = 0, 0.0

    def note(self, guarded: Mapping[Site, tuple[Any, ...]], others: Mapping[Site, tuple[Any, ...]]) -> None:
        """The numbers that a trace has read, and others that may get symbols. It raises past the bound on compiles."""
        changed = [site.line for site, numbers in guarded.items() if self._numbers.get(site, numbers) != numbers]
        if self.turned is not None and tuple(self.path) not in self._paths:
            changed.append(self.turned.line)
        if changed and self._compiles == MAX_COMPILES:
            raise GraphBreak(
                f"cannot capture the model at {changed[0]}: it reads values in Python that keep changing, and has been "
                f"compiled for {MAX_COMPILES + 1} sets of them. Compute with tensors, or pad to a few shapes"
            )
        self._compiles += bool(changed)
        self._paths.add(tuple(self.path))
        for site, numbers in (*guarded.items(), *others.items()):
            if (earlier := self._numbers.get(site, numbers)) != numbers:
                places = self.varying.setdefault(site, set())
                places.update(place for place, (old, new) in enumerate(zip(earlier, numbers)) if old != new)
            self._numbers[site] = numbers

    @property
    def has_numbers(self) -> bool:
        return bool(self._numbers)

    def places_for_symbols(self, site: Site, numbers: Sequence[Any]) -> list[int]:
        """Where several of a list of lengths have changed, the others will. No symbol is below 2."""
        if site in self.static or site in self.static_for_now or site not in self.varying:
            return []
        is_list = site.is_of_values and len(self.varying[site]) > 1
        places = range(len(numbers)) if is_list else sorted(self.varying[site])
        return [at for at in places if at < len(numbers) and type(numbers[at]) is int and numbers[at] > 1]

    def worth_running_ahead(self, functions: Mapping[Site, Sequence[Site]]) -> frozenset[Site]:
        """Of calls of functions, each with its reads, those that read numbers which have changed."""
        counts = {site for site in self.varying if any(type(each) is not bool for each in self._numbers[site])}
        return frozenset(call for call, reads in functions.items() if counts.intersection(reads)) - self.static

    def take_branch(self, line: Location, guess: Callable[[], bool]) -> bool:
        """The answer for the trace's next branch: the last run's, or else that at the same line, or else a guess."""
        before, answer = self.path[-1] if self.path else (self._first, True)
        if (branch := before.following.get((answer, line))) is None:
            usual = self._by_line.get((line.file, line.line))
            branch = before.following[answer, line] = Branch(line, guess() if usual is None else usual)
        self.path.append((branch, branch.expected))
        return branch.expected

    def turn(self, branch: Branch) -> None:
        branch.expected = self._by_line[branch.line.file, branch.line.line] = not branch.expected

    def expects(self, path: Path) -> bool:
        return not path or (self.unpredictable is None and all(branch.expected == answer for branch, answer in path))

    def note_run(self, path: Path) -> None:
        """One whose flags have all held."""
        self.turned, self._dropped = None, max(self._dropped - 1 / RUNS_PER_DROPPED_RUN, 0)
        for branch, _ in path:
            branch.is_guess = False

    def note_dropped_run(self, path: Path, failure: GraphBreak) -> bool:
        """Returns whether to look the call up again. Otherwise the model's Python has to run."""
        self.turned = None
        if not path:
            return False
        number = failure.branch if isinstance(failure, FailedCheck) else None
        branch, answer = path[-1 if number is None else number]
        self._dropped += 1
        if self._dropped > MAX_DROPPED_RUNS:
            self.unpredictable = branch.line
            return True
        if number is None or branch.dead_end == (not answer):
            return False
        for each, _ in path[: number + 1]:
            each.is_guess = False
        self.turn(branch)
        self.turned = branch
        return True
