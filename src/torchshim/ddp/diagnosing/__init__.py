"""Turns records into findings and a verdict."""
