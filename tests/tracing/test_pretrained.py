"""Pretrained models, downloaded from the Hugging Face hub."""

import pytest
import torch
import transformers
from support import stock
from torch.testing import assert_close

import torchshim as ts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")]


def images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 16 * length, 16 * length)}


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, length - 2 :] = 0
    return {"input_ids": torch.randint(1000, (batch, length)), "attention_mask": mask}


@pytest.mark.parametrize(
    "name, kind, inputs, fixed",
    [
        ("microsoft/resnet-50", "AutoModelForImageClassification", images, {}),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM", tokens, {}),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", tokens, {"use_cache": False}),
    ],
)
def test_traced_saved_and_reloaded(tmp_path, name, kind, inputs, fixed):
    model = getattr(transformers, kind).from_pretrained(name).eval()
    example, other = inputs(1, 5), inputs(3, 9)
    ts.trace(model, (), {**example, **fixed}, strict=False).save(path := tmp_path / "model.pt")
    module, expected = ts.load(path), model(**other, **fixed).logits
    assert list(module.to_torch().state_dict()) == list(model.state_dict())
    for run in (module, stock("load")(str(path))):
        assert_close(run(**other)["logits"], expected, rtol=1e-4, atol=1e-4)
    if inputs is images:
        assert ts.verify(module, model, (), example) == []
