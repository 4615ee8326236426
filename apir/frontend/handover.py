from apir.frontend.tracing.backward import BackwardInputs as Handover  # noqa: F401  # MOVED
