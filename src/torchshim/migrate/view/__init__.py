"""The torch view: the `nn.Module` that `Module.to_torch` returns."""
