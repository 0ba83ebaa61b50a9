"""`torchshim.DataLoader`, the drop-in subclass of torch's loader."""
