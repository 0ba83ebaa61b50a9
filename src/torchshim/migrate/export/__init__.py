"""Exports a TorchScript module by running `torch.export` on its decompiled code.

Start at `export.py`. In this package, a cond is a call of `torch.cond`, and a side is one arm of a
branch. A point is a value for each dynamic size. A rehearsal runs the method at one point, on
tensors without values. A view is the `nn.Module` that `Module.to_torch` returns.
"""
