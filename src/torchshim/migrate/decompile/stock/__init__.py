"""Recognising the modules that do what a class of `torch.nn` does."""
