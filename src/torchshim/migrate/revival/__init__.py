"""Rewrites archives that only an older torch runs into ones that this torch runs."""
