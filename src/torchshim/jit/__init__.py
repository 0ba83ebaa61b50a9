"""TorchScript: IR, plans, modules and tracing. The public names are in `torchshim`."""
