"""Translates a dataset's `__getitem__` into a program that makes whole batches."""
