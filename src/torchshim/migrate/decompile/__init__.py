"""From a TorchScript module to Python source. docs/architecture.md describes the steps."""
