"""`apir.dataloader`: an epoch of whole batches, and the position in it."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from apir.comm import World, world_for
from apir.comm.meeting import user_line
from apir.engine.arguments import check_count
from apir.engine.data.batches import checksum, dimensions_of
from apir.engine.data.exchange import BY_DATA_RANK, Exchange, Whole
from apir.engine.data.recipe import Recipe, recipe_for
from apir.engine.data.seeding import generators_in, salts_of
from apir.engine.data.shares import Epoch, Share, after
from apir.errors import Error, warn
from apir.formats.values import check_version
from apir.ir.mesh import Mesh
from apir.tensor import full
from apir.tune.job.settings import loading_mesh, running_mesh

VERSION = 1


def dataloader(
    data: Any,
    mesh: Mesh,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int = 0,
    sharded: bool | None = None,
    seed: int | None = None,
    device: torch.device | str | None = None,
) -> Loader:
    """Whole batches for a compiled model, of which each rank loads only its rows. Every rank calls it, and iterates."""
    if not isinstance(mesh, Mesh):
        raise Error(f"apir.dataloader needs an apir.Mesh, not a {type(mesh).__name__}")
    check_count("seed", seed, least=0, optional=True)
    recipe, target = recipe_for(data, batch_size, shuffle, collate_fn, num_workers, sharded), device or mesh.device
    running = running_mesh(mesh)
    world = world_for(loading_mesh(mesh, running), device=torch.device(target))
    return Loader(recipe, world, torch.device(target), seed, leaves_pieces=lambda mesh: mesh == running)


class Loader:
    """Each iteration is the next epoch. After `load_state_dict`, the first goes on where that one was."""

    def __init__(
        self,
        recipe: Recipe,
        world: World,
        device: torch.device,
        seed: int | None = None,
        joined: int = 1,
        leaves_pieces: Callable[[Mesh], bool] = lambda mesh: True,
    ) -> None:
        """`joined` batches make one. A batch is gathered unless `leaves_pieces` of this world's mesh."""
        self._leaves_pieces = leaves_pieces
        self.recipe, self.joined, self._exchange = recipe, joined, Exchange(world, device)
        self._place, self._places = world.mesh.data_rank, world.mesh.data_size
        salts = salts_of(generators_in(recipe.data)) if recipe.is_indexed else {}
        self._seed, self._salts = self._exchange.gather((torch.initial_seed() if seed is None else int(seed), salts))[0]
        self._is_sharded = recipe.sharded if self._places > 1 else False
        self._lengths: Sequence[int] = self._survey() if recipe.is_indexed else ()
        self.epoch = 0
        self._position = 0
        """The rows of this epoch that are done; of ready batches, the batches."""
        self._orders: list[torch.Tensor] = []
        """The states of the user's generators when the epoch began."""
        self._resumes = self.has_resumed = False
        self._dimensions = 0
        self._goes_on = False
        """Whether the data is an iterator that stands at the position already."""

    def __iter__(self) -> Iterator[Any]:
        return (whole.parts[0] for whole in self.wholes())

    def __len__(self) -> int:
        recipe = self.recipe
        if recipe.batch_size is not None and recipe.is_indexed:
            rows = sum(self._lengths) if self._is_sharded else len(recipe.data)
            return math.ceil(rows / (recipe.batch_size * self.joined))
        if self._is_sharded:
            raise TypeError("the number of batches in these shards is not known ahead")
        sized: Any = recipe.data if recipe.sampler is None else recipe.sampler
        return math.ceil(len(sized) / ((recipe.batch_size or 1) * self.joined))

    def set_epoch(self, epoch: int) -> None:
        check_count("epoch", epoch, least=0)
        if epoch != self.epoch or not self._resumes:
            self.epoch, self._position = int(epoch), 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "seed": self._seed,
            "epoch": self.epoch,
            "position": self._position,
            "shards": self._places if self._is_sharded else 1,
            "orders": self._orders if self._position else self._generator_states(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state.get("version"), VERSION, "the position in the data")
        if state["position"] and state["shards"] not in (1, self._places):
            raise Error(
                f"the checkpoint is in the middle of an epoch over {state['shards']} shards, and {self._places} data "
                "ranks cannot go on from there. Resume on as many, or from a checkpoint at the end of an epoch"
            )
        self._seed, self.epoch, self._position = state["seed"], state["epoch"], state["position"]
        self._orders, self._resumes = list(state["orders"]), True
        self._restore_generators()

    def wholes(self) -> Iterator[Whole]:
        if self._position and not self._resumes:
            self.epoch, self._position = self.epoch + 1, 0
        self._resumes, self.has_resumed = False, self._position > 0
        self._begin_epoch()
        epoch = Epoch(self.recipe, self._seed, self.epoch, self.joined, self._place, self._places, self._salts)
        shares = self._shares(epoch)
        is_sharded = bool(self._is_sharded)
        is_split = is_sharded or (self.recipe.is_indexed and self._places > 1)
        # Shards go through the whole epoch again, since only all of them together know where a batch ends.
        done = 0 if is_sharded and not self._goes_on else self._position
        while (whole := self._exchange.whole(next(shares, None), epoch, done, is_split, is_sharded)) is not None:
            done += whole.items
            if done > self._position:
                self._position, self._dimensions = done, self._dimensions or dimensions_of(whole.parts[0])
                yield whole if self._leaves_pieces(self._exchange.world.mesh) else full(whole)
            if not self._exchange.active:
                break
        self.epoch, self._position = self.epoch + 1, 0

    def continues(self, earlier: Loader | None) -> None:
        """An iterator that the earlier loader took from cannot go back, so nothing of it is skipped."""
        if earlier is not None and self.recipe.data is earlier.recipe.data and self._position == earlier._position:
            self._goes_on = isinstance(self.recipe.data, Iterator)

    def batching_for(self, data: Any, has_size: bool) -> tuple[int | None, Any]:
        """The batch size and collate function that cut other data as this is cut, unless it is in batches already."""
        origin, is_list = self.recipe.origin, isinstance(data, list | tuple) and bool(data)
        size = self.recipe.batch_size if origin is None else origin.batch_size
        is_ready = not has_size and (size is None or (is_list and 0 < dimensions_of(data[0]) == self._dimensions))
        return (None, None) if is_ready or isinstance(data, DataLoader) else (size, self.recipe.collate)

    def is_at_the_end(self) -> bool:
        """Whether it is known that the running epoch has no more batches."""
        recipe = self.recipe
        with contextlib.suppress(TypeError):
            whole = getattr(recipe.sampler, "sampler", recipe.data)
            return 0 < self._position == (sum(self._lengths) if self._is_sharded else len(whole))
        return False

    def _survey(self) -> list[int]:
        signatures, replicas_agree = self._exchange.by_place(self.recipe.signature())
        lengths, lengths_agree = self._exchange.by_place(len(self.recipe.data))
        if not lengths_agree:
            raise Error(f"ranks with the same mesh.data_rank have data of different lengths; {BY_DATA_RANK}")
        if self._is_sharded is None and len(set(signatures)) == 1:
            signatures, replicas_agree = self._probe(lengths[0])
        self._decide(signatures, replicas_agree)
        if not self._is_sharded and len(set(lengths)) > 1:
            raise Error(f"sharded=False, but the ranks' data has {lengths} rows")
        return lengths

    def _probe(self, length: int) -> tuple[list[Any], bool]:
        """Shards of one length look alike, until rows are loaded."""
        own = self.recipe.probe(self._seed)
        signatures, replicas_agree = self._exchange.by_place((length, own))
        if (
            len(set(signatures)) > 1
            and replicas_agree
            and any(self._exchange.gather(self.recipe.probe(self._seed) != own))
        ):
            raise Error(
                f"at {user_line()}, the ranks load different rows, but so does one rank each time, and apir cannot "
                "tell shards from random augmentation. Say sharded=True if each data rank has data of its own, and "
                "otherwise sharded=False"
            )
        return signatures, replicas_agree

    def _decide(self, signatures: list[Any], replicas_agree: bool) -> None:
        if self._is_sharded is None:
            differ = len(set(signatures)) > 1
            lengths_differ = len({signature[0] for signature in signatures}) > 1
            self._is_sharded = lengths_differ or (differ and replicas_agree)
            if self._is_sharded:
                warn("the ranks hold different data, so each is taken to be a shard; say sharded=True or sharded=False")

    def _begin_epoch(self) -> None:
        self.recipe.set_epoch(self.epoch)
        self._exchange.begin()
        if not self._position and (states := self._generator_states()):
            self._orders = self._exchange.gather(states)[0]
        self._restore_generators()

    def _generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self.recipe.generators()]

    def _restore_generators(self) -> None:
        for generator, state in zip(self.recipe.generators(), self._orders):
            generator.set_state(state)

    def _shares(self, epoch: Epoch) -> Iterator[Share]:
        if self.recipe.is_indexed:
            return epoch.indexed(self._lengths if self._is_sharded else None, self._position)
        lists = epoch.stream()
        if self._is_sharded is None:
            ahead = list(itertools.islice(lists, 1))
            self._decide(*self._exchange.by_place((len(ahead), checksum(ahead))))
            lists = itertools.chain(ahead, lists)
        if not self._is_sharded:
            rest = lists if self._goes_on else after(lists, self._position)
            return epoch.streamed(rest, is_whole=True, start=self._position)
        if self.recipe.batch_size is None or self.recipe.origin is not None:
            return epoch.streamed(lists, is_whole=False, start=0)
        return epoch.streamed_in_turns(lists, lambda: self._exchange.active)
