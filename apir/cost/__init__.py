"""The cost model, for passes, planner and tuner alike.

`ops` and `collectives` count what an op computes and what a collective sends. A `Cluster` turns those counts into
seconds, and `step` adds them up over a compiled program. Passes know no cluster, so they weigh the same counts by fixed
ratios.
"""
