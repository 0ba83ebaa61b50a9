"""Showing diagnoses: as text, JSON, a plot or a timeline."""
