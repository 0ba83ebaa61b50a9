"""The exceptions of torchshim. Bad arguments raise Python's own, such as TypeError."""

__all__ = ["BuildError", "ClosedError", "TorchError", "TorchShimError", "TraceError"]


class TorchShimError(RuntimeError):
    """The base of the errors below."""


class TorchError(TorchShimError):
    """libtorch raised an error. `backtrace` holds the C++ stack."""

    backtrace: str = ""


class RaisedByScript(TorchError):
    """A `raise` or `assert` in TorchScript code. It is private: users catch it as TorchError."""


class ClosedError(TorchShimError):
    """A handle was used after `close()`, or after its libtorch object was destroyed."""


class TraceError(TorchShimError):
    """The tracer was misused, or the trace cannot be trusted."""


class BuildError(TorchShimError):
    """The shim cannot be compiled or opened for the installed torch."""
