"""Integrations of the loaders with Lightning, Accelerate and torch.distributed.checkpoint."""
