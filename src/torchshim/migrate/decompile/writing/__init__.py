"""From the rewritten program to the text of `model.py`."""
