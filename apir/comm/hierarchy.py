"""Reductions that go through each node first, so that less crosses the network between nodes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch import Tensor

from apir.comm.link import Link
from apir.comm.tensors import dense
from apir.comm.transport import Group, Pending, Steps


class Hierarchy:
    """It has the methods of `Link` that it replaces. Only the round inside the node runs in the background.

    A group that lies on one node, has one rank on each, or more on some than on others, reduces as usual.
    """

    def __init__(self, link: Link, nodes: Sequence[Hashable]) -> None:
        self._link, self._nodes = link, nodes

    def start_all_reduce(
        self, tensors: Sequence[Tensor], group: Group, reduction: str, what: str, spare: Sequence[int] = ()
    ) -> Pending[list[Tensor]]:
        link = self._link
        if (table := self._table(group)) is None:
            return link.start_all_reduce(tensors, group, reduction, what, spare)
        inside, across = self._own_groups(table)
        parts = [dense(x).view(-1).tensor_split(len(inside)) for x in tensors]
        scattering = link.start_reduce_scatter(parts, inside, reduction, what)
        results = [x.new_empty(x.shape) for x in tensors]

        def finish() -> Steps[list[Tensor]]:
            slices = yield from link.start_all_reduce((yield from scattering.wait()), across, reduction, what).wait()
            outs = [x.view(-1).tensor_split(len(inside)) for x in results]
            yield from link.start_all_gather(slices, outs, inside, what).wait()
            return results

        return Pending(finish())

    def start_reduce_scatter(
        self, parts: Sequence[Sequence[Tensor]], group: Group, reduction: str, what: str
    ) -> Pending[list[Tensor]]:
        link = self._link
        if (table := self._table(group)) is None:
            return link.start_reduce_scatter(parts, group, reduction, what)
        inside, across = self._own_groups(table)
        # A rank collects its node's parts for the ranks that have its place on their own nodes.
        by_node = [[each[group.index(rank)] for rank in node] for each in parts for node in table]
        scattering = link.start_reduce_scatter(by_node, inside, reduction, what)

        def finish() -> Steps[list[Tensor]]:
            sums = yield from scattering.wait()
            regrouped = [sums[start : start + len(table)] for start in range(0, len(sums), len(table))]
            return (yield from link.start_reduce_scatter(regrouped, across, reduction, what).wait())

        return Pending(finish())

    def _table(self, group: Group) -> list[Group] | None:
        """The group's ranks, node by node."""
        by_node: dict[Hashable, list[int]] = {}
        for rank in group:
            by_node.setdefault(self._nodes[rank], []).append(rank)
        table = list(map(tuple, by_node.values()))
        return table if 1 < len(table) < len(group) and len(set(map(len, table))) == 1 else None

    def _own_groups(self, table: list[Group]) -> tuple[Group, Group]:
        inside = next(node for node in table if self._link.rank in node)
        return inside, tuple(node[inside.index(self._link.rank)] for node in table)
