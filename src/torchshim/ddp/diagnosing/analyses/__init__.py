"""What the records show, in numbers and without advice. Several rules may use one analysis."""
