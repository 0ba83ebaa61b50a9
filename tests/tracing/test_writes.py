"""`Tensor.data`, in-place writes and shared buffers mean in a trace what they do in its source."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from support import archive_of, kinds, reloaded, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = [pytest.mark.isolated, pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")]


class Layer(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.linear, self.norm = run, nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.register_buffer("mask", torch.tensor([1.0, 0, 1]))
        self.total, self.equal_total = torch.zeros(3), torch.zeros(3)
        self.table = torch.zeros(2, 3)
        self.row = self.table[1]
        self.end = self.mask[2:]
        self.large = torch.zeros(70_000)

    def forward(self, x):
        return self.run(self, x)


def returns_data(self, x):
    return self.linear(x).sigmoid().data * x


def reads_data_of_state(self, x):
    return self.linear(x) * self.linear.bias.data + self.mask.data


def rounds_behind_autograd(self, x):
    y = self.linear(x).sigmoid()  # whose backward pass reads y
    y.data.mul_(4).round_()
    return y


def masks_its_weight(self, x):
    self.linear.weight.data *= self.mask * 0.9
    self.mask.data.add_(x.data.mean(0))
    return self.linear(x)


def assigns_data(self, x):
    y = self.linear(x)
    y.data = y.data.sign()
    return y * x


def swaps_its_weight(self, x):
    weight = self.linear.weight
    kept = weight.data
    weight.data = kept.sign()
    y = self.linear(x)
    weight.data = kept
    return y + self.linear(x)


def assigns_to_state(self, x):
    self.mask.data = self.mask * 0.5 + x.mean(0)
    self.total.data = self.total + x.sum(0)
    return x * self.mask + self.total


def writes_after_reading(self, x):
    y = x + self.total
    self.total += x.detach().sum(0)
    return y


def writes_one_of_two_equal_tensors(self, x):
    self.total.copy_(x.detach()[0])
    return x + self.total * 2 + self.equal_total


def writes_through_a_view(self, x):
    y = x + self.table.sum(0)
    self.row.type_as(x).data.add_(x.sum(0))
    return y


def writes_a_view_of_a_buffer(self, x):
    y = x * self.mask.clone()
    self.end += x.detach().mean()
    return y


def reads_a_view_of_a_buffer(self, x):
    self.mask.add_(x.detach().mean())
    return x + self.end


def writes_a_large_tensor(self, x):
    self.large[:3] += 1
    return x + self.large[:3]


def keeps_statistics(self, x):
    y = x * self.norm.running_mean.clone() + self.total
    self.norm(x)
    nn.functional.batch_norm(x, self.total, self.equal_total, training=True)
    return y


def starts_afresh(self, x):
    made = [
        torch.tensor([1.0, 2, 3]),
        torch.Tensor([1, 2, 3]),
        torch.as_tensor([1.0, 2, 3]).type_as(x),
        torch.from_numpy(np.ones(70_000, np.float32))[:3],
        x.new([1, 2, 3]),
    ]
    for each in made:
        each.data.add_(x.sum(0))
    return x * sum(made)


DATA = [returns_data, reads_data_of_state, rounds_behind_autograd, masks_its_weight]
DATA += [assigns_data, swaps_its_weight, assigns_to_state]
WRITES = [writes_after_reading, writes_one_of_two_equal_tensors, writes_through_a_view]
WRITES += [writes_a_view_of_a_buffer, reads_a_view_of_a_buffer]
WRITES += [writes_a_large_tensor, keeps_statistics, starts_afresh]


def outcome(model, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = model(x)
    y.sum().backward()
    return y, x.grad, [each.grad for each in model.parameters()], model.state_dict()


def test_every_form_repeats_its_source_call_after_call():
    for run in DATA + WRITES:
        print(run.__name__)
        model = nn.Sequential(Layer(run))
        module = ts.trace(model, torch.randn(2, 3))
        findings = ts.verify(module, model, torch.randn(2, 3), vary=())
        assert {finding.kind for finding in findings} <= {"training_mode"}
        forms = [reloaded(module).to_torch(), stock("load")(archive_of(module)), module.to_python()]
        model = copy.deepcopy(model)
        for x in torch.randn(3, 4, 3):
            expected = outcome(model, x)
            for form in [module.to_torch(), *forms]:
                assert_close(outcome(form, x), expected)


def test_writes_that_are_traced_in_inference_mode():
    for run in WRITES:
        model, x = Layer(run), torch.randn(2, 3)
        with torch.inference_mode():
            module = ts.trace(model, x)
        forms = reloaded(module), module
        model = copy.deepcopy(model)
        for _ in range(2):
            assert_close([form(x) for form in forms], [model(x)] * 2)


def test_data_that_is_only_read_is_a_detach():
    outside = nn.Parameter(torch.ones(3))
    with ts.TracingSession() as session:
        session.output(session.input(torch.ones(3)).data * outside.data)
    assert kinds(session.graph) == ["aten::detach", "aten::mul"] and session.findings == []


def test_export():
    for run in (returns_data, masks_its_weight, rounds_behind_autograd, writes_after_reading):
        model, x = Layer(run).eval(), torch.randn(2, 3)
        program = ts.trace(model, x).export(x).module()
        for x in torch.randn(3, 2, 3):
            assert_close(program(x), model(x))


def test_a_write_to_memory_that_an_assignment_has_shared_is_refused():
    def function(x):
        y, z = x * 2, x * 3
        z.data = y
        y.add_(1)
        return z

    with pytest.raises(ts.TraceError, match=r"test_writes.py:\d+ made the two tensors share"):
        ts.trace(function, torch.ones(2))


def test_converting_either_side_keeps_the_buffers_shared():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model[1].register_buffer("running_var", torch.ones(3), persistent=False)
    module = ts.trace(model, torch.randn(4, 3))
    view = module.to_torch()
    for side, dtype in [(model, torch.float64), (view, torch.float32), (model[:], torch.bfloat16)]:
        side.to(dtype)
        twin, x = pickle.loads(pickle.dumps(model)), torch.randn(4, 3, dtype=dtype)
        assert_close(module(x), twin(x))
        assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))


def test_a_buffer_whose_trace_is_gone_is_converted_as_usual():
    model = nn.BatchNorm1d(3)
    ts.trace(model, torch.randn(4, 3))
    gc.collect()
    before = model.running_mean
    assert model.double().running_mean.dtype == torch.float64 and before.dtype == torch.float32


def writes_result(x):
    y = x * 2
    torch.dropout(y, 0.5, False).add_(1)
    return y


def writes_input(x):
    y = x * 2
    dropped = torch.dropout(y, 0.5, False)
    y[0] = 5
    return dropped


def test_in_evaluation_a_write_reaches_both_sides_of_dropout():
    for function in (writes_result, writes_input):
        module = ts.trace(function, torch.ones(2))
        for each in (module, reloaded(module)):
            for step in range(4):  # the executor optimizes after the first calls
                assert_close(each(torch.ones(2) * step), function(torch.ones(2) * step))
