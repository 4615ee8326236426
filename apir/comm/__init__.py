"""Communication between ranks, embedded in one process or on torch.distributed."""

from apir.comm.collectives import Communicator
from apir.comm.handshake import Handshake
from apir.comm.launch import DEFAULT_TIMEOUT, world_for
from apir.comm.transport import Pending, Steps
from apir.comm.world import World

__all__ = ["DEFAULT_TIMEOUT", "Communicator", "Handshake", "Pending", "Steps", "World", "world_for"]
