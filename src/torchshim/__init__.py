"""libtorch's tracer, execution plans, modules, DDP logging data and data loader, from Python.

Importing it imports no torch, compiles nothing and loads no libtorch.
"""

from typing import TYPE_CHECKING

from torchshim import compat, ddp
from torchshim._common import moved
from torchshim._native.handle import HandleArray, live_handles
from torchshim.data.factory import make_data_loader
from torchshim.data.loader import DistributedRandomTensorDataLoader
from torchshim.data.options import DataLoaderOptions
from torchshim.data.samplers import DistributedRandomSampler, ElasticSampler
from torchshim.data.tensor_dataset import TensorDataset
from torchshim.ddp.logging_data import DDPLoggingData
from torchshim.deploy.export import export
from torchshim.errors import BuildError, ClosedError, TorchError, TorchShimError, TraceError
from torchshim.jit.declarations import Function, TypeInfo
from torchshim.jit.execution_plan import Code, ExecutionPlan, Instruction
from torchshim.jit.ir import Block, Graph, Node, Use, Value
from torchshim.jit.module import Module, load
from torchshim.jit.objects import Attribute, ClassType, Method, Object
from torchshim.jit.policies import (
    AttributePolicy,
    BufferPolicy,
    ModulePolicy,
    ParameterPolicy,
    SlotCursor,
)
from torchshim.jit.schema import Schema, SchemaArgument
from torchshim.jit.source import SourceLocation
from torchshim.jit.tracing_state import TracingState
from torchshim.migrate.audit.audit import audit
from torchshim.migrate.audit.audit_entry import AuditEntry
from torchshim.migrate.decompile.decompile import decompile
from torchshim.tensor import Tensor
from torchshim.tracing.trace import trace
from torchshim.tracing.trace_finding import TraceFinding
from torchshim.tracing.tracing_session import TracingSession
from torchshim.tracing.verify import verify

if TYPE_CHECKING:
    from torchshim.data.dropin.loader import DataLoader
else:

    def __getattr__(name: str) -> object:
        """`DataLoader` is a subclass of torch's, so torch is imported when it is first named."""
        if name != "DataLoader":
            raise AttributeError(f"module 'torchshim' has no attribute {name!r}")
        from torchshim.data.dropin.loader import DataLoader

        return DataLoader

    def __dir__() -> list[str]:
        return [*globals(), "DataLoader"]


moved.register_old_modules()

__version__ = "0.1.0"

__all__ = [
    "Attribute",
    "AttributePolicy",
    "AuditEntry",
    "Block",
    "BufferPolicy",
    "BuildError",
    "ClassType",
    "ClosedError",
    "Code",
    "DDPLoggingData",
    "DataLoader",
    "DataLoaderOptions",
    "DistributedRandomSampler",
    "DistributedRandomTensorDataLoader",
    "ElasticSampler",
    "ExecutionPlan",
    "Function",
    "Graph",
    "HandleArray",
    "Instruction",
    "Method",
    "Module",
    "ModulePolicy",
    "Node",
    "Object",
    "ParameterPolicy",
    "Schema",
    "SchemaArgument",
    "SlotCursor",
    "SourceLocation",
    "Tensor",
    "TensorDataset",
    "TorchError",
    "TorchShimError",
    "TraceError",
    "TraceFinding",
    "TracingSession",
    "TracingState",
    "TypeInfo",
    "Use",
    "Value",
    "audit",
    "compat",
    "ddp",
    "decompile",
    "export",
    "live_handles",
    "load",
    "make_data_loader",
    "trace",
    "verify",
]
