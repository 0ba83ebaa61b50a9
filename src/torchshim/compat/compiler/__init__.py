"""Drives torch's own compiler, so that a decompiled model becomes TorchScript again."""
