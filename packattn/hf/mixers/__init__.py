"""Hybrid models. A *mixer* is a causal layer that carries state along a row, outside attention:
a state-space layer, linear attention or a short convolution.

layers.py   which modules of a model are mixers
call.py     one call of a mixer on a packed batch
batches.py  gathers the documents into the batches that a mixer gets, and scatters its outputs
kernels.py  whether a mixer's kernels take boundaries, and under which keywords
"""
