"""The parts of the torch view, which is in `torch_view.py` because pickles name that file."""
