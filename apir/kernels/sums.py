# MOVED
from apir.kernels.fused import LazyMatmul as Product  # noqa: F401  # MOVED
from apir.kernels.fused import LazyRows as Rows  # noqa: F401  # MOVED
from apir.kernels.fused import Total  # noqa: F401  # MOVED
