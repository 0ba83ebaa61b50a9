"""How each operator of libtorch is written in Python."""
