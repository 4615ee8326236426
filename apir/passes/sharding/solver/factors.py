from apir.analysis.propagation import probe_sizes as probe_sizes  # MOVED
