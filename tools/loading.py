from apir_tools.support.loading import import_file  # noqa: F401  # MOVED
