import itertools
import os
import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from processes import run_in_processes
from small_jobs import Augmented, Stream, indices_in, padded, ragged
from torch.utils.data import DataLoader, DistributedSampler
from training import assert_same

import apir

MESH = apir.Mesh(dp=2)


def test_every_row_comes_once_and_the_generators_stay():
    torch.manual_seed(0)
    loader, before = apir.dataloader(Augmented(10), MESH, 4, shuffle=True), torch.get_rng_state()
    first, second = list(loader), list(loader)
    assert len(loader) == 3 and [len(each) for each in indices_in(first)] == [4, 4, 2]
    assert sorted(itertools.chain(*indices_in(first))) == list(range(10))
    assert indices_in(first) != indices_in(second)
    assert len(torch.cat([batch["noise"] for batch in first + second]).unique()) == 60
    assert torch.equal(torch.get_rng_state(), before)


def shuffled_loader():
    return DataLoader(Augmented(10), 4, shuffle=True, generator=torch.Generator().manual_seed(5))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: apir.dataloader(Augmented(10), MESH, 4, shuffle=True, seed=seed),
        lambda seed: apir.dataloader(Stream(range(10)), MESH, 4, seed=seed),
        lambda seed: apir.dataloader(shuffled_loader(), MESH, seed=seed),
        lambda seed: apir.dataloader(DataLoader(Augmented(10), 4, shuffle=True), MESH, seed=seed),
    ],
)
def test_a_loader_resumes_in_the_middle_of_an_epoch(make):
    unbroken, broken, resumed = make(1), make(1), make(2)
    expected = [*unbroken, *unbroken, *unbroken]
    done = [*broken, next(iter(broken))]
    resumed.load_state_dict(broken.state_dict())
    assert_same([*done, *resumed, *resumed], expected, 0)


def test_a_position_of_version_1_still_loads():
    loader = apir.dataloader(Augmented(6), MESH, 2, shuffle=True)
    loader.load_state_dict({"version": 1, "seed": 7, "epoch": 1, "position": 2, "shards": 1, "orders": []})
    assert indices_in(loader) == [[2, 1], [4, 3]]


def test_a_data_loader_keeps_its_own_order():
    ours, theirs = apir.dataloader(shuffled_loader(), MESH), shuffled_loader()
    assert indices_in([*ours, *ours]) == indices_in([*theirs, *theirs])


@pytest.mark.parametrize("data", [Augmented(7), Stream(range(7))])
def test_workers_change_no_row(data):
    alone, helped = (list(apir.dataloader(data, MESH, 3, num_workers=count, seed=0)) for count in (0, 2))
    assert indices_in(helped) == [[0, 1, 2], [3, 4, 5], [6]]
    if isinstance(data, Augmented):
        assert_same(helped, alone, 0)


def test_rows_may_hold_none_and_strings():
    ((x, name, label),) = apir.dataloader([(torch.ones(2), "a", None), (torch.ones(2), "b", None)], MESH, 2)
    assert (x.shape, list(name), label) == ((2, 2), ["a", "b"], None)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Augmented(4), {"batch_size": 0}, "batch_size=0"),
        ((torch.ones(4), torch.ones(4)), {"batch_size": 2}, "TensorDataset"),
        (Stream([1]), {"batch_size": 2, "shuffle": True}, "shuffle inside"),
        (DataLoader(Augmented(4), 2), {"batch_size": 3}, "another batch_size"),
        (ragged(2, 3), {"batch_size": 2}, "collate_fn that pads"),
        (ragged(2, 3), {"collate_fn": padded}, "needs a batch_size"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(apir.Error, match=message):
        list(apir.dataloader(data, MESH, **options))


class Unseeded(Augmented):
    def __getitem__(self, index):
        return torch.rand(2, generator=torch.Generator().manual_seed(index + 100 * apir.Mesh().rank))


class WithGenerators(Augmented):
    def __init__(self, length):
        super().__init__(length)
        self.own, self.arrays = torch.Generator().manual_seed(0), numpy.random.RandomState(1)
        self.transforms = [SimpleNamespace(arrays=numpy.random.default_rng(apir.Mesh().rank), numbers=random.Random(2))]

    def __getitem__(self, index):
        (transform,) = self.transforms
        drawn = [self.arrays.rand(), transform.arrays.random(), transform.numbers.random()]
        return torch.tensor(drawn) + torch.rand(3, generator=self.own)


class Files(Augmented):
    """Its first rows are padding, and its rows are objects."""

    def __getitem__(self, index):
        return SimpleNamespace(pixels=numpy.full(1, index and index + self.first))


class Noisy(Augmented):
    def __getitem__(self, index):
        return torch.tensor(random.SystemRandom().random())


def load_shards_of_one_length():
    mesh = apir.Mesh(dp=2)
    with pytest.warns(UserWarning, match="taken to be a shard"):
        loader = apir.dataloader(Files(3, 10 * mesh.rank), mesh, 6, collate_fn=lambda rows: [x.pixels[0] for x in rows])
    assert list(loader) == [[0, 1, 2, 0, 11, 12]]
    with pytest.raises(apir.Error, match=r"test_data\.py.*sharded=False"):
        apir.dataloader(Noisy(4), mesh, 4)
    assert [len(each) for each in apir.dataloader(Noisy(4), mesh, 4, sharded=False)] == [4]


def test_shards_of_one_length_are_told_from_one_dataset():
    run_in_processes(load_shards_of_one_length, 2)


def epochs_that_no_mesh_changes(mesh):
    torch.manual_seed(mesh.rank)
    counted = Augmented(9)
    loaders = [
        apir.dataloader(counted, mesh, 4, shuffle=True),
        apir.dataloader(Stream(range(5)), mesh, 4),
        apir.dataloader(WithGenerators(6), mesh, 4),
        apir.dataloader(shuffled_loader(), mesh),
        apir.dataloader(ragged(2, 3, 6, 4, 5), mesh, 4, collate_fn=padded, num_workers=1),
        apir.dataloader([{"x": torch.ones(2) * each, "name": str(each)} for each in range(3)], mesh, 3),
    ]
    batches = [apir.full(list(loader)) for loader in loaders]
    assert list(batches[-1][0].pop("name")) == ["0", "1", "2"]
    return batches, counted.loaded


def load_on_four_ranks():
    mesh = apir.Mesh(dp=2, tp=2)
    place, found = mesh.data_rank, {}

    def indices(*args, **options):
        return indices_in(apir.dataloader(args[0], mesh, *args[1:], **options))

    found["piece"] = apir.local(next(iter(apir.dataloader(Augmented(5), mesh, 5)))["index"]).tolist()
    shard = [range(7), range(10, 12)][place]
    found["shards"] = indices(Augmented(len(shard), shard.start), 4, sharded=True)
    found["streams"] = indices(Stream(shard), 4, sharded=True)
    found["loaders"] = indices(DataLoader(Augmented(len(shard), shard.start), 3), sharded=True)
    with pytest.warns(UserWarning, match="taken to be a shard"):
        assert indices(Augmented(len(shard), shard.start), 4) == found["shards"]
    with pytest.warns(UserWarning, match="taken to be a shard"):
        assert indices(Stream(shard), 4) == found["streams"]
    data = Augmented(2, 10 * place)
    with pytest.warns(UserWarning, match="taken to be a shard"):
        assert indices(data, 4) == [[0, 1, 10, 11]]
    data.first = 0
    assert indices(data, 4) == [[0, 1]]
    data = Augmented(5)
    found["sampler"] = indices(DataLoader(data, 1, sampler=DistributedSampler(data, shuffle=False)))
    with pytest.warns(UserWarning, match="sends its own"):
        found["unseeded"] = apir.full(list(apir.dataloader(Unseeded(4), mesh, 4)))
    with pytest.raises(apir.Error, match=r"mesh\.data_rank"):
        indices(Augmented(4 + mesh.rank), 2, sharded=True)

    broken, resumed = (apir.dataloader(Stream(shard), mesh, 4, sharded=True) for _ in range(2))
    first = next(iter(broken))
    resumed.load_state_dict(broken.state_dict())
    assert indices_in([first, *resumed]) == found["streams"]
    return found, *epochs_that_no_mesh_changes(mesh)


def test_each_rank_loads_its_own_rows_of_the_same_batches():
    results = run_in_processes(load_on_four_ranks, 4)
    expected, order = epochs_that_no_mesh_changes(apir.Mesh())
    for rank, (found, batches, loaded) in enumerate(results):
        assert_same(batches, expected, 0)
        assert loaded[4:] == [[*order[:2], *order[4:6], order[8]], [*order[2:4], *order[6:8]]][rank // 2]
        assert found["piece"] == [[0, 1, 2], [3, 4]][rank // 2]
        assert found["shards"] == found["streams"] == [[0, 1, 10, 11], [2, 3, 4, 5], [6]]
        assert found["loaders"] == [[0, 1, 2, 10, 11], [3, 4, 5], [6]]
        assert found["sampler"] == [[0, 1, 2, 3], [4]]
        assert_same(found["unseeded"], results[0][0]["unseeded"], 0)


class Synthetic(torch.utils.data.Dataset):
    def __init__(self, seed):
        self.generator, self.opened_by = numpy.random.default_rng(seed), None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return torch.tensor(self.generator.normal())


def load_synthetic():
    def rows(seed, **options):
        return apir.full(next(iter(apir.dataloader(Synthetic(seed), apir.Mesh(dp=2), 4, seed=0, **options)))).tolist()

    assert rows(0) == rows(0, num_workers=1) != rows(1)


def test_a_dataset_keeps_its_seed_and_workers_open_their_own_files():
    run_in_processes(load_synthetic, 2)
