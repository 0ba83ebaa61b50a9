"""`torchshim.DataLoader`: the one part of `data` that imports torch as it is imported."""
