"""Choosing the mesh and the options for a model and a cluster.

The model is captured once. Its repeated layers are cut down to one, and the passes run on that for each kind of mesh,
with axes of stand-in sizes. That gives a rough cost for any sizes and options, by which a best-first search orders the
candidates. Only the best few go through the passes at full depth, to get the cost model's own figures.
"""
