"""Patches of torch's Python internals. Each module says why its patch is needed."""
