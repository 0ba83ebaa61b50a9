"""Quantized archives export as plain arithmetic that rounds as they do."""

import io

import pytest
import torch
from support import archive_of, stock
from torch import nn
from torch.ao import quantization

import torchshim as ts

pytestmark = pytest.mark.skipif(
    torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="other kernels round otherwise"
)


class Residual(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.quantize, self.dequantize = quantization.QuantStub(), quantization.DeQuantStub()
        self.block = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.ReLU())
        self.sum = torch.ao.nn.quantized.FloatFunctional()
        self.head = nn.Sequential(
            nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 5), last
        )

    def forward(self, x):
        x = self.quantize(x)
        return self.dequantize(self.head(self.sum.add(x, self.block(x))))


def static(last):
    model = Residual(last).eval()
    quantization.fuse_modules(model.block, ["0", "1"], inplace=True)
    # With 8-bit weights, processors without VNNI saturate on input beyond the observed range.
    default = quantization.get_default_qconfig()
    seven_bits = default.weight.with_args(quant_min=-64, quant_max=63)
    model.qconfig = quantization.QConfig(default.activation, seven_bits)
    observed = quantization.prepare(model)
    observed(torch.randn(8, 3, 6, 6))
    return quantization.convert(observed)


def dynamic():
    layers = nn.Sequential(nn.Flatten(), nn.Linear(108, 8), nn.ReLU(), nn.Linear(8, 2, bias=False))
    return quantization.quantize_dynamic(layers.eval(), {nn.Linear})


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("make", [lambda: static(nn.Dropout()), dynamic], ids=["static", "dynamic"])
def test_a_quantized_model_gives_the_same_numbers(make, how):
    model, example = make(), torch.randn(2, 3, 6, 6)
    module = ts.load(
        archive_of(stock(how)(model, example) if how == "trace" else stock(how)(model))
    )
    with pytest.warns(UserWarning, match="floating point"):
        program = module.export(example, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, saved := io.BytesIO())
    saved.seek(0)
    exported = torch.export.load(saved).module()
    batches = [torch.randn(9, 3, 6, 6) * scale for scale in (0, 1e-4, 1, 5)]
    rows = torch.cat([torch.isclose(exported(x), model(x), atol=1e-6).all(1) for x in batches])
    assert (~rows).sum() <= 1  # On another processor, a tie may be rounded the other way.


def test_a_mismatch_names_saturation_as_a_cause():
    layer = torch.ao.nn.quantized.Linear(64, 16)
    layer.set_weight_bias(
        torch.quantize_per_tensor(torch.ones(16, 64), 1 / 127, 0, torch.qint8), None
    )
    layer.scale = 100.0
    quantize = torch.ao.nn.quantized.Quantize(1.0, 0, torch.quint8)
    model = nn.Sequential(quantize, layer, torch.ao.nn.quantized.DeQuantize())
    example = torch.full((2, 64), 250.0)
    if model(example)[0, 0] == 250 * 64:
        pytest.skip("this processor does not saturate")
    with pytest.raises(ts.TorchError, match=r"is wrong for.*have saturated.*--inputs"):
        ts.load(archive_of(stock("trace")(model, example))).export(example)


def test_an_operator_without_a_plain_form_is_refused():
    example = torch.randn(2, 3, 6, 6)
    module = ts.load(archive_of(stock("trace")(static(nn.Sigmoid()), example)))
    with pytest.raises(ts.TorchError, match=r"\.py:\d+.*sigmoid on a quantized tensor"):
        module.export(example)
