"""What people do with packages that call `torch.jit`. Run as `package_jobs.py JOB [PREFER]`."""

import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchshim.compat

FOLDER = tempfile.TemporaryDirectory()
ARCHIVE = Path(FOLDER.name) / "model.pt"


def assert_learns(parameters, loss, steps=20, rate=0.02):
    optimizer, losses = torch.optim.Adam(parameters, lr=rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0], losses


def assert_traces(model, example, other, **options):
    torch.jit.save(torch.jit.trace(model.eval(), example, **options), ARCHIVE)
    assert_close(torch.jit.load(ARCHIVE)(*other), model(*other), rtol=1e-4, atol=1e-4)


def torch_geometric():
    from torch_geometric import nn

    x, edges, labels = torch.randn(9, 4), torch.randint(9, (2, 20)), torch.randint(2, (9,))
    loss = torch.nn.functional.cross_entropy

    def ending_in(last):
        layers = [(nn.GCNConv(4, 8), "x, edges -> x"), (last(8, 2), "x, edges -> x")]
        return nn.Sequential("x, edges", layers)

    # Torch's compiler rejects the GATConv of 2.8.1.
    eager, source = ending_in(nn.GATConv), ending_in(nn.SAGEConv)
    scripted = torch.jit.script(source)
    assert_learns(eager.parameters(), lambda: loss(eager(x, edges), labels))
    assert_learns(source.parameters(), lambda: loss(scripted(x, edges), labels))
    assert_close(scripted(x, edges), source(x, edges))
    assert nn.TopKPooling(4)(x, edges)[0].shape == (5, 4)


def gpytorch():
    import gpytorch as gp

    class Model(gp.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gp.likelihoods.GaussianLikelihood())
            self.mean, self.kernel = gp.means.ConstantMean(), gp.kernels.RBFKernel()

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    class Prediction(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            return (given := self.model(x)).mean, given.variance

    x = torch.linspace(0, 1, 30)
    model = Model(x, (6 * x).sin())
    fit = gp.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    with gp.settings.max_cholesky_size(0):  # the solver that it scripts
        assert_learns(model.parameters(), lambda: -fit(model(x), (6 * x).sin()))
    with torch.no_grad(), gp.settings.fast_pred_var(), gp.settings.trace_mode():
        model.eval()(x + 0.01)
        assert_traces(Prediction(model), x + 0.01, (x + 0.02,))


def _unet():
    from monai.networks.nets import UNet

    return UNet(2, 1, 2, channels=(4, 8), strides=(2,), num_res_units=1), torch.randn(2, 1, 8, 8)


def monai():
    from monai.data import load_net_with_metadata, save_net_with_metadata
    from monai.losses import DiceLoss
    from monai.networks import convert_to_torchscript

    model, x = _unet()
    loss = DiceLoss(softmax=True, to_onehot_y=True)
    assert_learns(model.parameters(), lambda: loss(model(x), x > 0))
    traced = convert_to_torchscript(model, inputs=[x], verify=True, device="cpu", use_trace=True)
    save_net_with_metadata(traced, str(ARCHIVE), meta_values={"kept": 1})
    loaded, metadata, _ = load_net_with_metadata(str(ARCHIVE))
    assert metadata["kept"] == 1
    assert_close(loaded(-x), model(-x))


def monai_scripting():
    from monai.networks import convert_to_torchscript

    model, x = _unet()
    assert_close(convert_to_torchscript(model)(-x), model(-x))
    if torch.jit.script is torchshim.compat.script:
        with pytest.raises(TypeError, match="cannot save UNet"):
            convert_to_torchscript(model, str(ARCHIVE))
        return
    convert_to_torchscript(model, str(ARCHIVE), inputs=[x], verify=True, device="cpu")
    assert_close(torchshim.load(ARCHIVE)(-x), model(-x))


def pyro():
    import pyro
    from pyro import distributions, infer, optim

    def model(data):
        mean = pyro.sample("mean", distributions.Normal(0.0, 10.0))
        with pyro.plate("data", 50):
            pyro.sample("seen", distributions.Normal(mean, 1.0), obs=data)

    data, found = torch.randn(50) + 3, []
    for loss in (infer.Trace_ELBO(), infer.JitTrace_ELBO(ignore_jit_warnings=True)):
        pyro.clear_param_store()
        guide = infer.autoguide.AutoNormal(model)
        steps = infer.SVI(model, guide, optim.Adam({"lr": 0.05}), loss)
        for _ in range(400):
            steps.step(data)
        found.append(guide.median()["mean"])
    chain = infer.MCMC(infer.NUTS(model, jit_compile=True, ignore_jit_warnings=True), 50)
    chain.run(data)
    found.append(chain.get_samples()["mean"].mean())
    assert_close(found, [data.mean()] * 3, atol=0.2, rtol=0)


def speechbrain():
    from speechbrain.lobes.features import Fbank
    from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
    from speechbrain.nnet.RNN import LiGRU

    features = Fbank(n_mels=20)(torch.randn(2, 4000))
    assert ECAPA_TDNN(20, lin_neurons=8, channels=[16] * 4 + [48])(features).shape == (2, 1, 8)
    model = LiGRU(8, input_shape=features.shape)
    assert_learns(model.parameters(), lambda: model(features)[0].square().mean(), 5)


def timm():
    import timm

    model, x = timm.create_model("mobilenetv3_small_050", num_classes=2), torch.randn(4, 3, 32, 32)
    assert_learns(model.parameters(), lambda: model(x).square().mean(), rate=1e-4)
    # Its usual activations are autograd functions, which no archive can hold.
    model = timm.create_model("efficientnet_b0", exportable=True)
    assert_traces(model, x, (-x[:1],))


def transformers():
    from transformers import DebertaV2Config, DebertaV2Model

    sizes = dict(hidden_size=16, num_attention_heads=2, intermediate_size=16, num_hidden_layers=2)
    attention = dict(relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"])
    model = DebertaV2Model(DebertaV2Config(vocab_size=20, **sizes, **attention))
    ids, wanted = torch.randint(20, (2, 12)), torch.randn(2, 12, 16)
    assert_learns(model.parameters(), lambda: (model(ids)[0] - wanted).square().mean())


def silero_vad():
    import silero_vad

    model = silero_vad.load_silero_vad()
    assert silero_vad.get_speech_timestamps(torch.zeros(16000), model) == []
    assert silero_vad.VADIterator(model)(torch.zeros(512)) is None


def clip():
    """A small model that is saved as OpenAI's are: traced, with "cuda" and float16 in its code."""
    import clip
    from clip.model import CLIP

    model = CLIP(16, 32, 1, 64, 16, 77, 49408, 64, 1, 1).eval()
    model.register_buffer("input_resolution", torch.tensor(32))
    image, text = torch.randn(2, 3, 32, 32), clip.tokenize(["a dog", "two cats"])
    examples = {"forward": (image, text), "encode_image": image, "encode_text": text}
    traced = torch.jit.trace_module(model, examples)
    for graph in (getattr(traced, name).graph for name in examples):
        for node in graph.findAllNodes("prim::Constant"):
            if node.output().type() == torch.DeviceObjType.get():
                node.s_("value", "cuda:0")
        for cast in graph.findAllNodes("aten::to"):
            for value in list(cast.inputs())[1:3]:
                if value.toIValue() == 6:
                    value.node().i_("value", 5)
    assert "cuda:0" in traced.encode_text.code
    traced.save(ARCHIVE)
    for jit, tolerance in [(True, 1e-4), (False, 2e-2)]:  # without, it rounds to float16
        loaded, _ = clip.load(str(ARCHIVE), device="cpu", jit=jit)
        for name, example in examples.items():
            args = example if name == "forward" else (example,)
            results = getattr(loaded, name)(*args), getattr(model, name)(*args)
            assert_close(*results, atol=tolerance, rtol=tolerance)


def e3nn():
    # It keeps slices in a file that torch 2.6 and later refuse by default.
    torch.serialization.add_safe_globals([slice])
    from e3nn import o3, set_optimization_defaults

    # It asserts that `script` gives a ScriptModule, which only torch's compiler can make.
    set_optimization_defaults(jit_script_fx=torch.jit.script is not torchshim.compat.script)
    product = o3.FullyConnectedTensorProduct("2x1o", "1x1o", "2x0e + 1x1e")
    x, y, turn = torch.randn(5, 6), torch.randn(5, 3), o3.rand_matrix()
    turned = [irreps.D_from_matrix(turn).T for irreps in (product.irreps_in1, product.irreps_in2)]
    expected = product(x, y) @ product.irreps_out.D_from_matrix(turn).T
    assert_close(product(x @ turned[0], y @ turned[1]), expected, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    torch.manual_seed(0)
    torchshim.compat.install(*sys.argv[2:])
    globals()[sys.argv[1]]()
