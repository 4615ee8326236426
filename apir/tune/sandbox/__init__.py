"""Keeping a trial's writes from the user's files. `confine` and `redirect` also run where apir is not imported."""
