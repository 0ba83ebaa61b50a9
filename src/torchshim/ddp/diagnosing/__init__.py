"""From records to findings, and from findings to a report."""
