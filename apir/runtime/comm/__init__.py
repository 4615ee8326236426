"""Communication between ranks, embedded in one process or on torch.distributed."""

from apir.runtime.comm.hierarchy import Hierarchy
from apir.runtime.comm.launch import DEFAULT_TIMEOUT, world_for
from apir.runtime.comm.link import Link
from apir.runtime.comm.meeting import Meeting
from apir.runtime.comm.transport import Pending, Steps
from apir.runtime.comm.world import World

__all__ = ["DEFAULT_TIMEOUT", "Hierarchy", "Link", "Meeting", "Pending", "Steps", "World", "world_for"]
