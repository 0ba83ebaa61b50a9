"""Datasets, samplers and the two loaders. The public names are in `torchshim`."""
