"""`torchshim record` puts this folder on PYTHONPATH, so that each Python process runs it."""
