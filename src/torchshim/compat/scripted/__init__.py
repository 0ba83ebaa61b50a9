"""Runs Python code so that it behaves as if compiled. These modules import torch."""
