from apir.planner.exact import CapturedModel as Subject  # noqa: F401  # MOVED
