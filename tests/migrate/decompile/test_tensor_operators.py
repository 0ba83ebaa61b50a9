"""Tensor operators are written as a person would write them, and do what libtorch's do."""

import ast
import collections

import pytest
import torch
from support import run_python
from tensor_cases import Compiled

from torchshim.jit.schema import Schema, SchemaArgument
from torchshim.migrate.decompile import ir, syntax
from torchshim.migrate.decompile.operators import plain, tensors


def each(text, words):
    return [text.replace("?", word) for word in words.split()]


AS_WRITTEN = [
    *each("x ? y", "+ - * / % == != < <= > >="),
    "ids // 2",
    *each("x ? 2", "** > =="),
    *each("mask ? (x > 0)", "& | ^"),
    *each("x ?= y; x", "+ - * /"),
    *("-x", "1 - x", "x @ w", "~mask", "2 ** x", "x.T", "x.mT", "x.add(y, alpha=2)"),
    *("x.view(2, -1)", "x.permute(1, 0)", "x.transpose(0, 1).contiguous()", "cube.flatten(1)"),
    *("x.sum(1, keepdim=True)", "x.mean(1)", "cube.mean([1, 2])", "x.sum()", "x.std()"),
    *("x.var(1, unbiased=False)", "x.argmax(1)", "x.cumsum(1)", "x.softmax(dim=-1)", "x.max()"),
    *("x.clamp(min=0)", "x.masked_fill(mask, -1.5)", "x.type_as(ids)", "x.triu(diagonal=1)"),
    *("x.index_select(0, ids)", "x.nonzero()"),
    *each("x.?()", "double half long int abs clone"),
    *("x.to(torch.int16)", "x.to(torch.float64, copy=True)", "torch.sigmoid(x)"),
    *("torch.cat([x, y], dim=1)", "torch.stack([x, y])", "torch.where(mask, x, y)"),
    *("torch.max(x, y)", "torch.div(x, y, rounding_mode='trunc')", "torch.bmm(cube.mT, cube)"),
    *("torch.einsum('ab,bc->ac', x, w)", "torch.linalg.inv(w)", "torch.fft.rfft(x)"),
    *("torch.special.erfcx(x)", "torch.tensordot(x, w, dims=([1], [0]))", "torch.block_diag(x, w)"),
    *("torch.cartesian_prod(v, v)", "torch.atleast_3d(x)", "torch.cdist(x, y)"),
    *each("F.?(x)", "relu gelu silu elu softplus hardswish logsigmoid"),
    *("F.relu(x, inplace=True)", "F.leaky_relu(x, 0.2)", "F.gelu(x, approximate='tanh')"),
    *("F.linear(x, w, v)", "F.layer_norm(x, [4], v, v, eps=1e-12)", "F.linear(x, w)"),
    *("F.conv2d(image, kernel, v, stride=2, padding=1)", "F.conv1d(cube, cube)"),
    "F.conv2d(image, kernel, padding='same')",
    "F.conv2d(image, kernel, padding=[1, 0], dilation=[2, 1])",
    "F.conv_transpose2d(image, kernel, v, stride=2, output_padding=1)",
    *("F.conv3d(volume, volume)", "F.avg_pool2d(image, 2)", "F.pixel_shuffle(image, 2)"),
    "F.scaled_dot_product_attention(cube, cube, cube, is_causal=True)",
]
SCRIPTED_AS_WRITTEN = [
    *("x.norm(2, dim=1, keepdim=True)", "x.conj()", "x.split([1, 2])[1]", "n - x", "x.mean(n - 1)"),
    "x.index_put_([ids], v, accumulate=True)",
    *("x * 0.5", "2 / x", "ids + 1.5", "ids << 1", "x.view(n, -1)", "x.sum(n - 1, keepdim=flag)"),
    *("x.to(y.device)", "x.to(ids.dtype)", "x.to(ids)", "x.to(y.device, ids.dtype)", "x.float()"),
    *("x.to('cpu')", "torch.zeros(n, 4, dtype=x.dtype, device=x.device)", "x.new_ones(n, 2)"),
    *("torch.arange(n, device=x.device)", "torch.rand(2, 3)", "torch.randint(5, [3])"),
    *("torch.full([n], 7)", "torch.zeros_like(x, dtype=torch.bool)", "x.argmax(maybe)"),
    *("list(x.split(2))", "list(x.unbind(1))", "x.chunk(2, dim=1)[1]", "x.is_contiguous()"),
    *("a, b = x.chunk(2, dim=1); a * b", "torch.cat(x.split(2, dim=1))", "x.is_floating_point()"),
    "image.contiguous(memory_format=torch.channels_last)",
]
# What these become depends on the compiler and on the version of torch.
OTHERS = [
    *("x.to(y.device)", "ids.to(x)", "torch.ones_like(ids)", "torch.eye(3)", "x.cpu()"),
    *("F.group_norm(image, 2, v, v)", "1.5 - ids.to(torch.uint8)", "3 - ids.to(torch.uint8)"),
    *(
        "torch.unique(mask, return_counts=True, dim=1)",
        "torch.unique_consecutive(mask, return_inverse=True)",
    ),
    *("x.max(1)[0]", "x.topk(2)[1]", "x.sort(1, descending=True)[0]", "x.split([1, 2])[1]"),
    *("F.dropout(x, 0.5, True)", "F.dropout(x, 0.5, False)", "F.dropout2d(image, 0.5, True)"),
    *("F.embedding(ids, w)", "F.embedding(ids, w, padding_idx=1)", "F.normalize(x)"),
    *("F.batch_norm(image, v.detach(), v.detach().abs(), v, v)", "F.instance_norm(image)"),
    *("F.batch_norm(image, None, None, training=True)", "F.adaptive_avg_pool2d(image, [1, 1])"),
    *("F.max_pool2d(image, 3, 2, 1)", "F.max_pool2d(image, 2, return_indices=True)[1]"),
    *each("F.pad(image, [1, 2, 0, 1], '?')", "constant reflect replicate circular"),
    *each("F.interpolate(image, size=[4, 9], mode='?')", "nearest nearest-exact bicubic area"),
    *each("F.interpolate(image, scale_factor=1.7, mode='?')", "nearest bilinear"),
    "F.interpolate(image, size=[3, 3], mode='bilinear', antialias=True)",
    "F.interpolate(cube, scale_factor=2.0, mode='linear', align_corners=True)",
    "F.interpolate(volume, scale_factor=0.6, mode='trilinear')",
    "F.grid_sample(image, grid, 'nearest', 'border', True)",
    "F.affine_grid(cube[:, :2, :3], [3, 1, 2, 2], False)",
    *("F.unfold(image, [2, 2], stride=[2, 2])", "F.pad(x, [1, 1], value=2.0)", "F.one_hot(ids)"),
    *("F.cross_entropy(x, ids, reduction='sum')", "F.mse_loss(x, y)", "F.smooth_l1_loss(x, y)"),
    *("torch.meshgrid(v, v, indexing='xy')[0]", "torch.broadcast_tensors(x, v)[1]"),
    *("torch.where(mask)[1]", "torch.unique(ids)", "x.norm()", "x.norm(1, [0, 1])", "x.norm(0.5)"),
    "torch.stft(image.flatten(), 8, window=torch.hann_window(8), return_complex=True)",
    *("torch.randn_like(x)", "torch.bernoulli(x.detach().sigmoid())", "x.new_zeros([2, 2])"),
    *("torch.add(ids, ids, out=ids)", "x.detach().requires_grad_()", "ids * 0.5", "7 % (ids + 1)"),
    "nn.utils.rnn.pad_sequence([x, y[:1]], batch_first=True, padding_value=2.0)",
    *each("torch.ops.aten.?_pad1d(cube, [1, 2])", "reflection replication"),
    *each("torch.constant_pad_nd(ids, [1, 0], ?)", "3 2.5 9007199254740993"),
]
SCRIPTED_OTHERS = [
    "device = y.device if flag else None; x.to(device, torch.float64)",
    "dtype = ids.dtype if flag else None; x.to(dtype)",
    *("parts = x.split(1); parts.append(y); parts", "x.split(1) + y.split(2)", "x.split(1)[1:]"),
    *("x.to(device=y.device, non_blocking=True)", "x.to(dtype=None, copy=True)", "x.mH", "x.H"),
    *("torch.meshgrid([v, v])", "torch.autograd.grad([(x * y).sum()], [x], create_graph=True)"),
    *("(x * x).sum().backward(retain_graph=True); y", "torch.einsum(x, [0, 1], [1])"),
    *("torch.embedding(w, ids, n - 3)", "torch.dropout(x, 0.5, flag)", "torch.range(0, 3)"),
    *("torch.ops.aten.slice(x, n - 1, 1)", "torch.ops.aten.alias(x)", "x.clamp(maybe, n)"),
    "torch.ops.aten.upsample_nearest2d(image, [9, 9], 1.7, 1.7)",
    "torch.zeros_like(x.to_sparse(), layout=torch.strided).is_sparse",
    *("torch.promote_types(x.dtype, ids.dtype) == x.dtype", "torch.result_type(x, 1)"),
]


@pytest.mark.parametrize("traced", [False, True])
def test_operators_come_back_as_written(traced, tmp_path):
    compiled = Compiled(AS_WRITTEN + ([] if traced else SCRIPTED_AS_WRITTEN), tmp_path, traced)
    assert compiled.differences() == compiled.differences(flag=False, maybe=1) == {}
    assert compiled.rewritten() == {}


@pytest.mark.parametrize("traced", [False, True])
def test_operators_agree_with_libtorch(traced, tmp_path):
    compiled = Compiled(OTHERS + ([] if traced else SCRIPTED_OTHERS), tmp_path, traced)
    assert compiled.differences() == compiled.differences(flag=False, maybe=1) == {}
    private = [case for case in OTHERS if "torch.ops" in compiled.written[case]]
    assert private == []


def type_of(declared):
    kind = declared.kind().removesuffix("Type").removeprefix("Sym")
    if kind == "Class":
        return ir.Type(kind, cls=ir.Class(str(declared), is_native=True))
    return ir.Type(
        "Int" if kind == "Var" else kind, items=(*map(type_of, declared.containedTypes()),)
    )


def op_for(schema):
    """A use of the operator in which no input is known."""
    arguments = schema.arguments
    declared = tuple(
        SchemaArgument(a.name, str(a.type), a.kwarg_only, a.is_write) for a in arguments
    )
    returns = tuple(str(result.type) for result in schema.returns)
    has_view = any(result.alias_info for result in schema.returns)
    operator = ir.Operator(
        Schema(schema.name, schema.overload_name, declared, returns),
        {a.name: a.default_value for a in arguments if a.has_default_value()},
        tuple(index for index, a in enumerate(arguments) if a.alias_info and has_view),
    )
    inputs, outputs = (
        [ir.Var(type_of(a.real_type)) for a in side] for side in (arguments, schema.returns)
    )
    return ir.Op(schema.name, inputs, outputs, operator=operator)


def outcome(op):
    args = [syntax.name(f"in{index}") for index in range(len(op.inputs))]
    try:
        spelling = plain.spell(op, args) or tensors.spell(op, args)
    except ir.NotDecompilable as refusal:
        assert op.kind in str(refusal)
        return "refused"
    text = ast.unparse(ast.fix_missing_locations(spelling))
    compile(text, op.kind, "exec")
    return "torch.ops" if "torch.ops" in text else "public"


def test_every_operator_is_spelled_or_refused_by_name():
    # What a node with any number of inputs or outputs does is not in its schema.
    schemas = [schema for schema in torch._C._jit_get_all_schemas() if "..." not in str(schema)]
    state = torch.get_rng_state()
    outcomes = {f"{s.name}.{s.overload_name}": outcome(op_for(s)) for s in schemas}
    assert torch.equal(state, torch.get_rng_state())
    counts = collections.Counter(
        kind for name, kind in outcomes.items() if name.startswith("aten::")
    )
    assert counts["public"] > 2000 and counts["refused"] < 50, counts
    assert outcomes["quantized::linear."] == "torch.ops"
    assert outcomes["prim::MKLDNNHardSwish."] == "refused"


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (ir.Op("prim::PythonOp", [], []), "Python code"),
        (ir.Op("prim::Constant", [], [ir.Var(ir.Type("Generator"))]), "holds a torch.Generator"),
        (ir.Op("custom::unknown", [], []), "only TorchScript's interpreter"),
    ],
)
def test_what_python_cannot_call_is_refused(op, reason):
    with pytest.raises(ir.NotDecompilable, match=f"{op.kind}: .*{reason}"):
        tensors.spell(op, [])


def test_probing_does_not_import_the_compiler():
    run_python(
        """
        import sys, torch
        from torchshim._common import dispatcher
        with dispatcher.intercepting(lambda schema, args, kwargs: torch.ops.aten.ones([1])):
            assert torch.zeros(2).shape == (1,)
        assert "torch._dynamo" not in sys.modules
        """
    )
