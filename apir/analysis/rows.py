from apir.analysis.indexing import Rowwise as Rows  # noqa: F401  # MOVED
from apir.analysis.indexing import as_rowwise as rows_of  # noqa: F401  # MOVED
from apir.analysis.indexing import produced_by as made_by  # noqa: F401  # MOVED
from apir.analysis.indexing import rowwise_along as with_label  # noqa: F401  # MOVED
