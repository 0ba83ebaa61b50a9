"""Published architectures. The pretrained ones are downloaded from the Hugging Face hub."""

import pytest
import torch
import transformers
from decompiling import assert_same_calls, imported, own_code, source_of
from support import archive_of, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Logits(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, inputs, mask=None):
        masks = {} if mask is None else {"attention_mask": mask}
        return self.model(inputs, **masks, **self.options)[0]


def images(batch, length):
    return (torch.randn(batch, 3, 8 * length, 8 * length),)


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, length - 2 :] = 0
    return torch.randint(50, (batch, length)), mask


@pytest.mark.parametrize(
    "name, kind, inputs, options",
    [
        ("microsoft/resnet-50", "AutoModelForImageClassification", images, {}),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM", tokens, {}),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", tokens, {"use_cache": False}),
    ],
)
def test_traced_pretrained_models(tmp_path, name, kind, inputs, options):
    eager = Logits(getattr(transformers, kind).from_pretrained(name), **options).eval()
    with torch.no_grad():
        ts.decompile(stock("trace")(eager, inputs(2, 5), check_trace=False), tmp_path / "out")
    model, other = imported(tmp_path / "out").load(), inputs(3, 9)
    results = [each(*other) for each in (model, eager)]
    assert_close(*results, rtol=1e-4, atol=1e-4)
    firsts = [next(each.parameters()) for each in (model, eager)]
    gradients = [
        torch.autograd.grad(y.sin().mean(), w) for y, w in zip(results, firsts, strict=True)
    ]
    assert_close(*gradients, rtol=1e-3, atol=1e-4)
    source = own_code((tmp_path / "out" / "model.py").read_text())
    assert source.count("\n") < 300 and "torch.ops" not in source


def test_a_bert_of_twelve_layers_is_short():
    sizes = dict(hidden_size=16, num_attention_heads=2, intermediate_size=32, vocab_size=50)
    eager = Logits(transformers.BertModel(transformers.BertConfig(**sizes))).eval()
    source = source_of(archive_of(stock("trace")(eager, tokens(2, 5), check_trace=False)))
    assert "[BertLayer() for _ in range(12)]" in source and source.count("\n") <= 400


@pytest.fixture
def torchvision():
    return pytest.importorskip("torchvision", reason="it has no build for this torch")


def test_resnet18_is_short(torchvision):
    eager, example = torchvision.models.resnet18().eval(), images(1, 4)
    for compiled in (stock("script")(eager), stock("trace")(eager, example, check_trace=False)):
        source = source_of(archive_of(compiled))
        assert "nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)" in source
        assert source.count("\n") <= 250


def test_a_scripted_faster_rcnn_detects_and_trains(torchvision, tmp_path):
    eager = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, min_size=96, max_size=128, box_score_thresh=0.0
    )
    archive = archive_of(stock("script")(eager.eval()))
    ts.decompile(archive, tmp_path / "out", imports=["torchvision"])
    model, pictures = (
        imported(tmp_path / "out").load(),
        [torch.rand(3, 96, 128), torch.rand(3, 70, 80)],
    )
    assert_same_calls(archive, [("forward", (pictures,))], model)
    assert len(model(pictures)[1][0]["boxes"]) > 0
    targets = [{"boxes": torch.tensor([[5.0, 5, 50, 60]]), "labels": torch.tensor([1])}] * 2
    losses = []
    for each in (model, stock("load")(archive_of(stock("script")(eager)))):
        torch.manual_seed(1)
        losses.append(each.train()(pictures, targets)[0])
    assert_close(*losses, rtol=1e-4, atol=1e-4)
