"""Small helpers that the wrappers and the tools share."""
