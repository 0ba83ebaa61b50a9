"""What the loaders need from each training framework, and what they must tell it."""
