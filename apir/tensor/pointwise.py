from apir.tensor.elementwise import with_strides  # noqa: F401  # MOVED
