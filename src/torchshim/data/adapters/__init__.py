"""Describes datasets as columns that C++ can gather, with one adapter for each kind of dataset."""
