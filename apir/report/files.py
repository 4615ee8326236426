from apir.formats.documents import write_atomically as write_whole  # noqa: F401  # MOVED
