"""Finding the uses of the functions that `torch.jit` lost, in Python files and notebooks."""
