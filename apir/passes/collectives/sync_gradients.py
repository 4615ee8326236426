from apir.ir.module import Module  # MOVED
from apir.passes.collectives.gather_embedding_rows import GatherEmbeddingRows
from apir.passes.collectives.reduce_gradients import Bucketed, ReduceGradients


class SyncGradients(ReduceGradients):
    """Bring gradients to their parameters' layouts."""

    name = "sync-gradients"

    def sync(self, module: Module) -> list[Bucketed]:
        GatherEmbeddingRows(self.reduce_dtype).run(module)
        return super().sync(module)
