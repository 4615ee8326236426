# MOVED
from apir.kernels.matmul import onednn_is_faster  # noqa: F401  # MOVED
from apir.kernels.matmul import onednn_mm as mm  # noqa: F401  # MOVED
