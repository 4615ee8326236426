"""`apir.Callback`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from apir.engine.logs import Logs

if TYPE_CHECKING:
    from apir.engine.engine import Engine


class Callback:
    """Every rank runs every callback, with the same logs. What one adds to the logs, later ones see."""

    order = 0
    """Lower ones run first."""

    def on_fit_begin(self, engine: Engine) -> None:
        pass

    def on_epoch_begin(self, engine: Engine) -> None:
        pass

    def on_step_begin(self, engine: Engine) -> None:
        pass

    def on_step_end(self, engine: Engine, logs: Logs) -> None:
        pass

    def on_epoch_end(self, engine: Engine, logs: Logs) -> None:
        pass

    def on_fit_end(self, engine: Engine) -> None:
        pass

    def close(self) -> None:
        """When `fit` ends, by an exception too. Other ranks may be gone by then."""

    def state_dict(self) -> dict[str, Any]:
        """For checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
