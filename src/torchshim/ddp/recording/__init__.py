"""Saving the logging maps of a running job to files."""
