"""The source of the shim, which is compiled against the installed torch on first use."""
