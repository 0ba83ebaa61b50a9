"""Rewrites of the program that keep its meaning and bring it closer to its source."""
