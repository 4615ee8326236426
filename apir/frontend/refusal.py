"""What capture says of a call that is right as it is, but that no fixed graph can stand for."""

from apir.errors import Error


class Refusal(Error):
    """A compiled model answers this by running the call op by op. Any other error reaches the user."""


class Raised(Refusal):
    """The model has raised after it had an effect. That holds for this call alone."""


class CaptureWarning(Error, UserWarning):
    """A call has a graph break, and runs in eager fallback. A filter can make it the `apir.Error` that it also is."""
