"""Rewrites archives that only an older torch runs into ones that this torch runs."""

from torchshim.migrate.revival.loader import load_revived

__all__ = ["load_revived"]
