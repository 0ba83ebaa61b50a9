"""The private names of torch that export relies on."""
