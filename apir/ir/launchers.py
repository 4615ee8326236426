from apir.launchers import TORCHRUN as TORCHRUN  # MOVED
from apir.launchers import launched as launched  # MOVED
from apir.launchers import launcher as launcher  # MOVED
from apir.launchers import local_rank as local_rank  # MOVED
from apir.launchers import master as master  # MOVED
