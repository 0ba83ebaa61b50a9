"""Wrappers of libtorch's TorchScript classes. The public names are in `torchshim`."""
