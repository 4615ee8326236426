from apir.frontend.guards.side_effects import state_refs_in as places_in  # noqa: F401  # MOVED
