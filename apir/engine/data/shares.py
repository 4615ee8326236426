"""What one process loads of each batch."""

from __future__ import annotations

import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from apir.engine.data.batches import stack_rows
from apir.engine.data.recipe import Recipe
from apir.engine.data.seeding import generators_in, isolated, seed_all, seed_each, seed_for
from apir.rng import fork_rng, preserved
from apir.tensor.convert import map_tensors

T = TypeVar("T")


class Share(NamedTuple):
    items: int
    """The rows; of ready batches, the batches."""
    batches: list[Any]
    """Collated. Only ready batches are several."""
    rows: bytes | None = None
    """Pickled and not collated, because the user's function must see those of all ranks."""
    order: int = 0
    """A checksum of the whole batch's indices."""
    is_last: bool = False


class Task(NamedTuple):
    indices: Sequence[Any]
    first: int
    """The place of the first of them in the epoch."""
    order: int


@dataclass
class Epoch:
    recipe: Recipe
    seed: int
    number: int
    joined: int
    """How many batches make one."""
    place: int
    places: int
    """This process's data rank, and their number."""
    salts: Mapping[str, int]
    """For the dataset's own generators."""

    def collate(self, rows: list[Any], start: int) -> Any:
        if self.recipe.collate is None:
            return stack_rows(rows)
        with fork_rng():
            seed_all(self.seed, self.number, "batch", start)
            return self.recipe.collate(rows)

    def share_of(self, rows: list[Any], start: int, is_whole: bool) -> Share:
        if is_whole or (rows and self.recipe.collate is None):
            return Share(len(rows), [self.collate(rows, start)])
        # A row that is a view would take all of its base along.
        return Share(len(rows), [], pickle.dumps(map_tensors(torch.clone, rows)) if rows else None)

    def indexed(self, lengths: Sequence[int] | None, start: int) -> Iterator[Share]:
        """From row `start` on; or, given the `lengths` of the shards that the data is in, from the beginning."""
        reader = _Reader(self, None if lengths is None else self.place)
        tasks = self._tasks(start) if lengths is None else self._tasks_in_shards(lengths)
        if not self.recipe.workers:
            return map(reader.__getitem__, tasks)
        options: Any = {"collate_fn": _as_it_is, "generator": torch.Generator(), **self.recipe.workers}
        options["generator"].manual_seed(seed_for(self.seed, self.number))
        return iter(DataLoader(reader, batch_size=None, sampler=tasks, **options))

    def _index_lists(self, start: int) -> Iterator[list[Any]]:
        if self.recipe.batch_size is not None:
            return chunks(self._order(len(self.recipe.data))[start:], self.recipe.batch_size * self.joined)
        lists = (list(each) for each in isolated(self._sample, self.seed, self.number, "order"))
        return (list(itertools.chain(*group)) for group in chunks(after(lists, start), self.joined))

    def _sample(self) -> Iterable[list[Any]]:
        assert self.recipe.origin is not None and self.recipe.sampler is not None
        # A DataLoader draws its workers' seed before its sampler draws.
        torch.empty((), dtype=torch.int64).random_(generator=self.recipe.origin.generator)
        return self.recipe.sampler

    def _order(self, length: int, *key: object) -> Sequence[int]:
        if not self.recipe.shuffle:
            return range(length)
        generator = torch.Generator().manual_seed(seed_for(self.seed, self.number, "order", *key))
        return torch.randperm(length, generator=generator, device="cpu").tolist()

    def _tasks(self, start: int) -> Iterator[Task]:
        for indices in self._index_lists(start):
            size, extra = divmod(len(indices), self.places)
            first = self.place * size + min(self.place, extra)
            own = indices[first : first + size + (self.place < extra)]
            yield Task(own, start + first, zlib.crc32(repr(indices).encode()))
            start += len(indices)

    def _tasks_in_shards(self, lengths: Sequence[int]) -> Iterator[Task]:
        if self.recipe.batch_size is None:
            batches: Iterable[list[Any]] = self._index_lists(0)
        else:
            # The shards take turns, so a batch is full for as long as any has rows.
            order = self._order(lengths[self.place], self.place)
            turns = ((at, row) for row in range(max(lengths)) for at, length in enumerate(lengths) if row < length)
            whole = chunks(turns, self.recipe.batch_size * self.joined)
            batches = ([order[row] for at, row in batch if at == self.place] for batch in whole)
        start = 0
        for indices in batches:
            yield Task(indices, start, 0)
            start += len(indices)

    def stream(self) -> Iterator[list[Any]]:
        """Lists of rows, as the data's own DataLoader would batch them; or each ready batch in a list."""
        return isolated(self._stream, self.seed, self.number, "stream")

    def _stream(self) -> Iterable[list[Any]]:
        recipe, origin = self.recipe, self.recipe.origin
        if recipe.batch_size is None:
            batches = map(recipe.data.__getitem__, self._order(len(recipe.data))) if recipe.shuffle else recipe.data
            return ([batch] for batch in batches)
        if origin is None and not recipe.workers:
            return chunks(recipe.data, recipe.batch_size)
        options = {} if origin is None else {"drop_last": origin.drop_last, "generator": origin.generator}
        return DataLoader(recipe.data, recipe.batch_size, collate_fn=_as_it_is, **options, **recipe.workers)

    def streamed(self, lists: Iterator[list[Any]], is_whole: bool, start: int) -> Iterator[Share]:
        for group in chunks(lists, self.joined):
            items = list(itertools.chain(*group))
            yield self.share_of(items, start, is_whole) if self.recipe.has_rows else Share(len(items), items)
            start += len(items)

    def streamed_in_turns(self, lists: Iterator[list[Any]], active: Callable[[], list[int]]) -> Iterator[Share]:
        """For a stream in shards: the data ranks that still have rows fill each batch together."""
        assert self.recipe.batch_size is not None
        rows, size = itertools.chain.from_iterable(lists), self.recipe.batch_size * self.joined
        ahead = list(itertools.islice(rows, 1))
        for start in itertools.count(0, size):
            places = active()
            wanted = sum(places[slot % len(places)] == self.place for slot in range(start, start + size))
            ahead += itertools.islice(rows, wanted)
            own, ahead = ahead[:wanted], ahead[wanted:]
            yield self.share_of(own, start, is_whole=False)._replace(is_last=not ahead)
            if not ahead:
                return


class _Reader(Dataset[Share]):
    def __init__(self, epoch: Epoch, shard: int | None) -> None:
        self._epoch, self._shard, self._generators = epoch, shard, generators_in(epoch.recipe.data)

    def __getitem__(self, task: Task) -> Share:
        epoch, rows = self._epoch, []
        with fork_rng(), preserved(self._generators.values()):
            for place, index in enumerate(task.indices, task.first):
                seed_all(*(key := (epoch.seed, epoch.number, self._shard, place)))
                seed_each(self._generators, epoch.salts, *key)
                rows.append(epoch.recipe.data[index])
        return epoch.share_of(rows, task.first, is_whole=epoch.places == 1)._replace(order=task.order)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def after(lists: Iterable[list[T]], skipped: int) -> Iterator[list[T]]:
    for items in lists:
        if skipped < len(items):
            yield items[skipped:]
        skipped = max(skipped - len(items), 0)


def _as_it_is(value: T) -> T:
    return value
