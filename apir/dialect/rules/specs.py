from apir.dialect.rules.helpers import slice_bounds as slice_bounds  # MOVED
