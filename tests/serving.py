"""Calling an exported ONNX model as a server would, with ONNX Runtime and NumPy alone."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves


def tensors_of(tree):
    """A number counts as a tensor, as it does among an ONNX model's outputs."""
    kept = (x for x in tree_leaves(tree) if x is not None and not isinstance(x, str))
    return [torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None) for x in kept]


class Served:
    """Feeds the state back by name, and gives the method's own outputs as a flat list."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.outputs = [each.name for each in self.session.get_outputs()]
        has_state = any(name.startswith("state.") for name in self.inputs)
        self.state = dict(np.load(Path(path).with_suffix(".state.npz"))) if has_state else {}

    def __call__(self, *args):
        arrays = [x.detach().numpy() for x in tree_leaves(args) if torch.is_tensor(x)]
        own = self.inputs[: len(self.inputs) - len(self.state)]
        results = self.session.run(None, dict(zip(own, arrays, strict=True)) | self.state)
        found = dict(zip(self.outputs, results, strict=True))
        self.state = {name: found.pop(f"next_{name}") for name in self.state}
        return [torch.from_numpy(each) for each in found.values()]
