"""Finds torch, compiles and opens the shim, and owns its handles."""
