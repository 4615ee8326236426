"""A clock for each stage, which plays its tapes in the schedule's order and waits for the others' messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from apir.cost.cluster import Cluster
from apir.cost.step.records import Exchange, Span, StageEstimate
from apir.cost.step.tape import BLOCK, MEET, RECEIVE, SEND, START, WAIT, Tape
from apir.errors import Error

POINTS_PER_STEP = 200


class Turn(NamedTuple):
    """One step of a stage."""

    phase: str
    name: str
    tape: Tape
    microbatch: int = 0
    settles: Sequence[Tape] = ()


class Board:
    """What the clocks tell each other."""

    def __init__(self) -> None:
        self.arrivals: dict[Hashable, tuple[float, Exchange]] = {}
        self.meetings: dict[Hashable, list[float]] = {}
        self.changes = 0


class Clock:
    def __init__(self, stage: StageEstimate, board: Board, cluster: Cluster, detail: bool) -> None:
        self.now, self._stage, self._board, self._detail = 0.0, stage, board, detail
        self._busy_share = 1 - cluster.traits.overlap
        self._links = {False: 0.0, True: 0.0}
        """When the link inside the node, and the network, have sent all that they were given."""
        self._finishes: dict[Exchange, float] = {}
        self._meetings: Counter[Hashable] = Counter()
        self._levels = [0, 0, 0]

    def play(self, turns: Sequence[Turn]) -> Iterator[None]:
        """It yields while it waits for another clock."""
        stage, resting = self._stage, sum(self._stage.resting)
        for turn in turns:
            tape = turn.tape
            for earlier in turn.settles:
                self._levels = [level - sent for level, sent in zip(self._levels, earlier.sending)]
            stage.peak_memory = max(stage.peak_memory, resting + sum(self._levels) + tape.rise)
            stage.compute += tape.seconds
            stage.flops += tape.flops
            begun, done = self.now, 0.0
            for kind, seconds, exchange, key in tape.events:
                self.now += seconds
                done += seconds
                if exchange is not None and kind != MEET:
                    self._transfer(kind, exchange, (key, turn.microbatch))
                elif key is not None:
                    asked = self.now
                    yield from self._receive((key, turn.microbatch)) if kind == RECEIVE else self._meet(key, exchange)
                    # A step that has hardly begun is shown from when its input comes.
                    if kind == RECEIVE and self.now - asked > done:
                        begun = self.now - done
            if self._detail:
                self._record(turn, begun)
            self._levels = [level + change for level, change in zip(self._levels, tape.change)]

    def _transfer(self, kind: int, exchange: Exchange, message: Hashable) -> None:
        if kind == WAIT:
            self._spend(exchange, max(self._finishes[exchange] - self.now, 0.0))
            return
        exchange.calls += 1
        self._stage.traffic += exchange.nbytes
        start = self.now if kind == BLOCK else max(self.now, self._links[exchange.crosses_nodes])
        end = start + exchange.duration
        if self._detail:
            label = f"{exchange.name} over {exchange.over}"
            lane = "blocking" if kind == BLOCK else "network" if exchange.crosses_nodes else "background"
            self._stage.spans.append(Span(lane, label, start, end, exchange.location))
        if kind == BLOCK:
            self._spend(exchange, exchange.duration)
            return
        self._links[exchange.crosses_nodes] = self._finishes[exchange] = end
        if kind == SEND:
            self._board.arrivals[message] = end, exchange
            self._board.changes += 1
        # Sender and receiver share the work of a message.
        self._spend(exchange, exchange.duration * self._busy_share * (1 if kind == START else 0.5))

    def _receive(self, message: Hashable) -> Iterator[None]:
        while message not in self._board.arrivals:
            yield
        arrival, exchange = self._board.arrivals.pop(message)
        self.now = max(self.now, arrival - exchange.duration)
        self._spend(exchange, max(arrival - self.now, exchange.duration * self._busy_share / 2))

    def _meet(self, stages: Hashable, exchange: Exchange | None) -> Iterator[None]:
        assert isinstance(stages, tuple)
        self._meetings[stages] += 1
        arrived = self._board.meetings.setdefault((stages, self._meetings[stages]), [])
        arrived.append(self.now)
        self._board.changes += 1
        while len(arrived) < len(stages):
            yield
        self.now = max(arrived)
        if exchange is not None:
            self._transfer(BLOCK, exchange, None)

    def _spend(self, exchange: Exchange, seconds: float) -> None:
        self.now += seconds
        self._stage.exposed += seconds
        exchange.exposed += seconds

    def _record(self, turn: Turn, begun: float) -> None:
        tape, stage = turn.tape, self._stage
        if tape.seconds and turn.name:
            stage.spans.append(Span(turn.phase, turn.name, begun, self.now))
        stretch, run = (self.now - begun) / (tape.seconds or 1), len(tape.curve) // POINTS_PER_STEP + 1
        stage.memory.append((begun, tuple(self._levels)))  # type: ignore[arg-type]
        for index in range(0, len(tape.curve), run):
            seconds, change = max(tape.curve[index : index + run], key=lambda point: sum(point[1]))
            levels = tuple(level + each for level, each in zip(self._levels, change))
            stage.memory.append((begun + seconds * stretch, levels))  # type: ignore[arg-type]


def play_all(board: Board, players: list[Iterator[None]]) -> None:
    while players:
        changes = board.changes
        waiting = [player for player in players if next(player, True) is None]
        if len(waiting) == len(players) and board.changes == changes:
            raise Error("the stages would wait for each other forever, so the step has no time")
        players = waiting
