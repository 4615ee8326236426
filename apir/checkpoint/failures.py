"""Making an exception on one rank an exception on all.

The runtime does that for what is raised inside a compiled call. This does it for the rest of a job, such as the
dataset or a callback, and gives the other ranks the whole traceback.
"""

from __future__ import annotations

import contextlib
import secrets
import traceback
from collections.abc import Iterator
from contextvars import ContextVar

import torch
import torch.distributed as dist

from apir import comm
from apir.comm.blame import Note, follow_notes, leave_note
from apir.comm.session import current_session
from apir.errors import Error

PATIENCE_SECONDS = 15.0
"""How long a rank that has raised waits for the others. After that it goes alone, and they lose their connections."""
_LONGEST_TRACEBACK = 20_000

_is_inside = ContextVar("apir.failing_together", default=False)


@contextlib.contextmanager
def failing_together(world: comm.World) -> Iterator[None]:
    """If the body raises on one rank, the others raise `apir.Error` with its traceback. Later calls still work."""
    if world.is_embedded or world.mesh.size == 1 or _is_inside.get():
        yield
        return
    token = world.meet("the start of a run", payload=secrets.token_bytes(8)).payload
    assert dist.group.WORLD is not None
    session, notes = current_session(), dist.PrefixStore(f"apir/{token.hex()}", dist.group.WORLD.get_group_store())
    outside = _is_inside.set(True)
    try:
        yield
        world.meet("the end of a run")
    except Exception as error:
        is_cause = not _comes_from_communication(error)
        if is_cause:
            text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
            leave_note(notes, session.rank, Note(f"rank {session.rank} failed:\n{text.rstrip()}", ()))
        # This releases the ranks that wait for a message, and the meeting those that wait at another meeting.
        session.interrupt(error)
        with contextlib.suppress(Error):
            comm.world_for(world.mesh, PATIENCE_SECONDS, torch.device("cpu")).meet("giving up a run")
        if is_cause or not (found := follow_notes(notes, session.rank, session.everyone)):
            raise
        raise Error(found[0].text) from None
    finally:
        _is_inside.reset(outside)


def _comes_from_communication(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, Error) and str(frame.f_globals.get("__name__")).startswith(f"{comm.__name__}.")
