"""The loaders of an Engine."""

from __future__ import annotations

from typing import Any

from apir.driver.compiled import from_other_meshes
from apir.engine.context import Job
from apir.engine.data.batches import moved, rows_in
from apir.engine.data.exchange import Whole
from apir.engine.data.loader import Loader
from apir.engine.data.recipe import recipe_for
from apir.engine.progress import Progress
from apir.errors import Error


class Feeding:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self.fitted: Loader | None = None
        """That of the last `fit`."""

    def loader(
        self, data: Any, batch_size: int | None, shuffle: bool | None, loading: dict[str, Any], joined: int = 1
    ) -> Loader:
        for name in loading.keys() - {"collate_fn", "num_workers", "sharded"}:
            raise Error(f"there is no option {name!r}; those for loading are collate_fn, num_workers and sharded")
        if not isinstance(data, Loader):
            recipe, seed = recipe_for(data, batch_size, shuffle, **loading), self._progress.seed
        elif batch_size not in (None, data.recipe.batch_size) or shuffle not in (None, data.recipe.shuffle):
            raise Error("the loader has another batch_size or shuffle; give them to apir.dataloader alone")
        else:
            recipe, seed = data.recipe, data.state_dict()["seed"]
        return Loader(recipe, self._job.loading_world, self._job.device, seed, joined, self._job.takes_pieces_of)

    def like_fit(self, data: Any, batch_size: int | None, loading: dict[str, Any]) -> Loader:
        """It cuts rows as the last `fit` did, unless it is told otherwise."""
        if self.fitted is not None and not isinstance(data, Loader):
            size, collate = self.fitted.batching_for(data, has_size=batch_size is not None)
            batch_size, loading = size if batch_size is None else batch_size, {"collate_fn": collate} | loading
        return self.loader(data, batch_size, None, loading)

    def whole(self, batch: Any) -> Whole:
        batch = from_other_meshes(batch, self._job.running_mesh)
        return Whole([moved(batch, self._job.device)], [rows_in(batch)], 1)
