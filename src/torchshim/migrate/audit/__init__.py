"""Saying what each model file needs, without loading it."""
