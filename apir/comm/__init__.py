"""Communication between ranks, embedded in one process or on torch.distributed."""

from apir.comm.hierarchy import Hierarchy
from apir.comm.launch import DEFAULT_TIMEOUT, world_for
from apir.comm.link import Link
from apir.comm.meeting import Meeting
from apir.comm.transport import Pending, Steps
from apir.comm.world import World

__all__ = ["DEFAULT_TIMEOUT", "Hierarchy", "Link", "Meeting", "Pending", "Steps", "World", "world_for"]
