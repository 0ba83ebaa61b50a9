"""Runs Python with the meaning that compiling would give it. These modules import torch."""
