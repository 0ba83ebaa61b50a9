"""Datasets as columns that can be gathered in C++, with one adapter for each kind of dataset."""
