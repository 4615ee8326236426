"""What each collective and each message of a pipeline costs, and which send a receive waits for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from apir.cost.cluster import Cluster
from apir.cost.kernels import shard_of
from apir.cost.step.records import Exchange
from apir.cost.transfers import KINDS, Group, bytes_sent, collective_time, group_of, pair_of
from apir.dialect.pipe import Receive, Send
from apir.ir.graph import Function, Op
from apir.ir.mesh import STAGE_AXIS, Mesh
from apir.schedule.steps import Part


class Wiring:
    def __init__(self, functions: Mapping[Part, Function], mesh: Mesh, cluster: Cluster) -> None:
        self._mesh, self._cluster = mesh, cluster
        self._parts = {op: part for part, function in functions.items() for op in function.walk_all()}
        self.exchanges: dict[Op, Exchange] = {}
        self.messages: dict[Op, Op] = {}
        """The send that each send and each receive stands for."""
        sends, receives = defaultdict(list), defaultdict(list)
        for part, function in functions.items():
            for position, op in enumerate(function.ops):
                if isinstance(op.definition, Send):
                    sends[part, op.attrs["to"]].append(op)
                elif isinstance(op.definition, Receive):
                    sender = Part(op.attrs["source"], part.phase, op.attrs.get("sent_in", op.attrs["source"]))
                    receives[sender, part.rank].append((op.attrs.get("order", position), op))
        for channel, sent in sends.items():
            for send, (_, receive) in zip(sent, sorted(receives[channel], key=lambda pair: pair[0])):
                self.messages[send] = self.messages[receive] = send

    def exchange(self, op: Op) -> Exchange:
        if op not in self.exchanges:
            part = self._parts[op]
            name = op.name.partition(".")[2]
            kind = next((kind for kind in KINDS if name.startswith(kind)), "all_to_all")
            size = max(sum(shard_of(value.type).nbytes for value in values) for values in (op.operands, op.results))
            over, group = self._group(op, part.rank)
            self.exchanges[op] = Exchange(
                name.replace("_start", " (weights)" if "gather" in name else " (gradients)"),
                over,
                part.phase.partition("_")[0],
                op.location,
                part.rank,
                bytes_sent(kind, size, group.size),
                collective_time(kind, size, group, self._cluster, op.attrs.get("hierarchical", False)),
                group.crosses_nodes,
            )
        return self.exchanges[op]

    def _group(self, op: Op, stage: int) -> tuple[str, Group]:
        if "to" in op.attrs:
            pair = pair_of(self._mesh, STAGE_AXIS, stage, op.attrs["to"], self._cluster)
            return f"{STAGE_AXIS} {stage}->{op.attrs['to']}", pair
        if stages := op.attrs.get("stages"):
            ends = pair_of(self._mesh, STAGE_AXIS, stages[0], stages[-1], self._cluster)
            return STAGE_AXIS, Group(len(stages), 1 if ends.crosses_nodes else len(stages))
        return op.attrs["axis"].name, group_of(self._mesh, op.attrs["axis"].name, self._cluster)
