"""Writes a model in the format of the runtime that serves it, and checks it in that runtime."""
