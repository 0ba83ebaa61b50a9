"""`torch.export` over the code that the decompiler writes."""
