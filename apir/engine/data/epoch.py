"""One epoch of local batches: what this process loads of each global batch."""

from __future__ import annotations

import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from apir.containers import map_tensors
from apir.engine.data.batches import stack_samples
from apir.engine.data.seeding import generators_in, isolated, seed_all, seed_each, seed_for
from apir.engine.data.source import DataSource
from apir.rng import fork_rng, preserved

T = TypeVar("T")


class LocalBatch(NamedTuple):
    items: int
    """The samples; of ready batches, the batches."""
    batches: list[Any]
    """Collated. Only ready batches are several."""
    samples: bytes | None = None
    """Pickled and not collated, because the user's function must see those of all ranks."""
    order: int = 0
    """A checksum of the global batch's indices."""
    is_last: bool = False


class _LoadTask(NamedTuple):
    indices: Sequence[Any]
    first: int
    """The place of the first of them in the epoch."""
    order: int


@dataclass
class Epoch:
    source: DataSource
    seed: int
    number: int
    joined: int
    """How many batches make one."""
    data_rank: int
    data_size: int
    salts: Mapping[str, int]
    """For the dataset's own generators."""

    def collate(self, samples: list[Any], start: int) -> Any:
        if self.source.collate is None:
            return stack_samples(samples)
        with fork_rng():
            seed_all(self.seed, self.number, "batch", start)
            return self.source.collate(samples)

    def local_batch(self, samples: list[Any], start: int, is_global: bool) -> LocalBatch:
        if is_global or (samples and self.source.collate is None):
            return LocalBatch(len(samples), [self.collate(samples, start)])
        # A sample that is a view would take all of its base along.
        return LocalBatch(len(samples), [], pickle.dumps(map_tensors(torch.clone, samples)) if samples else None)

    def indexed(self, lengths: Sequence[int] | None, start: int) -> Iterator[LocalBatch]:
        """From sample `start` on; or, given the `lengths` of the shards that the data is in, from the beginning."""
        reader = _LocalBatchDataset(self, None if lengths is None else self.data_rank)
        tasks = self._tasks(start) if lengths is None else self._tasks_in_shards(lengths)
        if not self.source.workers:
            return map(reader.__getitem__, tasks)
        options: Any = {"collate_fn": _as_it_is, "generator": torch.Generator(), **self.source.workers}
        options["generator"].manual_seed(seed_for(self.seed, self.number))
        return iter(DataLoader(reader, batch_size=None, sampler=tasks, **options))

    def _index_lists(self, start: int) -> Iterator[list[Any]]:
        if self.source.batch_size is not None:
            return chunks(self._order(len(self.source.data))[start:], self.source.batch_size * self.joined)
        lists = (list(each) for each in isolated(self._sample, self.seed, self.number, "order"))
        return (list(itertools.chain(*group)) for group in chunks(after(lists, start), self.joined))

    def _sample(self) -> Iterable[list[Any]]:
        assert self.source.origin is not None and self.source.sampler is not None
        # A DataLoader draws its workers' seed before its sampler draws.
        torch.empty((), dtype=torch.int64).random_(generator=self.source.origin.generator)
        return self.source.sampler

    def _order(self, length: int, *key: object) -> Sequence[int]:
        if not self.source.shuffle:
            return range(length)
        generator = torch.Generator().manual_seed(seed_for(self.seed, self.number, "order", *key))
        return torch.randperm(length, generator=generator, device="cpu").tolist()

    def _tasks(self, start: int) -> Iterator[_LoadTask]:
        for indices in self._index_lists(start):
            size, extra = divmod(len(indices), self.data_size)
            first = self.data_rank * size + min(self.data_rank, extra)
            own = indices[first : first + size + (self.data_rank < extra)]
            yield _LoadTask(own, start + first, zlib.crc32(repr(indices).encode()))
            start += len(indices)

    def _tasks_in_shards(self, lengths: Sequence[int]) -> Iterator[_LoadTask]:
        if self.source.batch_size is None:
            batches: Iterable[list[Any]] = self._index_lists(0)
        else:
            # The shards take turns, so a batch is full for as long as any has samples.
            order = self._order(lengths[self.data_rank], self.data_rank)
            turns = (
                (at, sample) for sample in range(max(lengths)) for at, length in enumerate(lengths) if sample < length
            )
            joint = chunks(turns, self.source.batch_size * self.joined)
            batches = ([order[sample] for at, sample in batch if at == self.data_rank] for batch in joint)
        start = 0
        for indices in batches:
            yield _LoadTask(indices, start, 0)
            start += len(indices)

    def stream(self) -> Iterator[list[Any]]:
        """Lists of samples, as the data's own DataLoader would batch them; or each ready batch in a list."""
        return isolated(self._stream, self.seed, self.number, "stream")

    def _stream(self) -> Iterable[list[Any]]:
        source, origin = self.source, self.source.origin
        if source.batch_size is None:
            batches = map(source.data.__getitem__, self._order(len(source.data))) if source.shuffle else source.data
            return ([batch] for batch in batches)
        if origin is None and not source.workers:
            return chunks(source.data, source.batch_size)
        options = {} if origin is None else {"drop_last": origin.drop_last, "generator": origin.generator}
        return DataLoader(source.data, source.batch_size, collate_fn=_as_it_is, **options, **source.workers)

    def streamed(self, lists: Iterator[list[Any]], is_global: bool, start: int) -> Iterator[LocalBatch]:
        for group in chunks(lists, self.joined):
            items = list(itertools.chain(*group))
            has_samples = self.source.has_samples
            yield self.local_batch(items, start, is_global) if has_samples else LocalBatch(len(items), items)
            start += len(items)

    def streamed_in_turns(self, lists: Iterator[list[Any]], active: Callable[[], list[int]]) -> Iterator[LocalBatch]:
        """For a stream in shards: the data ranks that still have samples fill each batch together."""
        assert self.source.batch_size is not None
        samples, size = itertools.chain.from_iterable(lists), self.source.batch_size * self.joined
        ahead = list(itertools.islice(samples, 1))
        for start in itertools.count(0, size):
            ranks = active()
            wanted = sum(ranks[slot % len(ranks)] == self.data_rank for slot in range(start, start + size))
            ahead += itertools.islice(samples, wanted)
            own, ahead = ahead[:wanted], ahead[wanted:]
            yield self.local_batch(own, start, is_global=False)._replace(is_last=not ahead)
            if not ahead:
                return


class _LocalBatchDataset(Dataset[LocalBatch]):
    def __init__(self, epoch: Epoch, shard: int | None) -> None:
        self._epoch, self._shard, self._generators = epoch, shard, generators_in(epoch.source.data)

    def __getitem__(self, task: _LoadTask) -> LocalBatch:
        epoch, samples = self._epoch, []
        with fork_rng(), preserved(self._generators.values()):
            for place, index in enumerate(task.indices, task.first):
                seed_all(*(key := (epoch.seed, epoch.number, self._shard, place)))
                seed_each(self._generators, epoch.salts, *key)
                samples.append(epoch.source.data[index])
        return epoch.local_batch(samples, task.first, is_global=epoch.data_size == 1)._replace(order=task.order)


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
