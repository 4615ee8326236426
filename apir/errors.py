"""The errors that apir raises on purpose."""


class Error(Exception):
    """Base of every error that apir raises on purpose."""


class CheckError(Error):
    """A pass changed a result, or a sharding rule disagrees with its op."""
