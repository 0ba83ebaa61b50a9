"""Each reach past the public surface of torch's Python side, with its reason."""
