"""Datasets, samplers and the loader. The public names are in `torchshim`."""
