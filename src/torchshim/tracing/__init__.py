"""Tools that make and check traces: `TracingSession`, `trace` and `verify`."""
