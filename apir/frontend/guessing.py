from apir.frontend.speculative import fake_call as sketch_of  # noqa: F401  # MOVED
