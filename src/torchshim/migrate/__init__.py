"""Tools that describe a TorchScript module, or carry it over to plain PyTorch."""
