"""Sets of operator kinds, for the properties that schemas do not state."""

from __future__ import annotations

from torchshim.migrate.decompile.ir import EXITS


def kinds(aten: str = "", *, prim: str = "", py: str = "") -> frozenset[str]:
    """Operator kinds, from space-separated names in each namespace."""
    names = {"aten": aten, "prim": prim, "py": py}
    return frozenset(f"{space}::{name}" for space in names for name in names[space].split())


# Effects. The operators in ACT may change anything, though their schemas do not say so.
ACT = EXITS | kinds(
    "warn manual_seed set_grad_enabled backward grad retain_grad save _assert_async",
    prim="CallMethod CallFunction PythonOp SetAttr Enter Exit Print",
    py="call store assert_not_none",
)
UPDATE_STATISTICS = kinds("batch_norm instance_norm native_batch_norm")
MAY_RAISE = kinds("floordiv remainder Int Float", py="convert")
ONLY_ARRANGE = kinds(
    "__is__ __isnot__",
    prim="ListConstruct TupleConstruct TupleIndex TupleSlice TupleUnpack dtype device",
    py="range iterate",
)
READ_SHAPES = kinds("size dim numel", prim="shape")
RESHAPE_IN_PLACE = kinds(
    "resize_ resize_as_ set_ as_strided_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ "
    "set_data"
)
# These may give a view of an input, though their schemas do not say so.
MAY_VIEW = kinds(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout type_as einsum meshgrid "
    "broadcast_tensors atleast_1d atleast_2d atleast_3d unsafe_chunk unsafe_split "
    "unsafe_split_with_sizes _unsafe_view sum_to_size _grad_sum_to_size to_dense _to_dense "
    "conj_physical cartesian_prod dequantize pad constant_pad_nd pad_sequence "
    "_pack_padded_sequence _pad_packed_sequence"
)
READ_ANY_SEQUENCE = kinds(
    "__getitem__ __contains__ __is__ __isnot__ len list", prim="ListUnpack", py="iterate"
)

# Dtypes of results.
GIVE_BOOLS = kinds(
    "eq ne lt le gt ge isnan isinf isfinite isposinf isneginf signbit isin any all "
    "logical_and logical_or logical_not logical_xor"
)
GIVE_FLOATS = kinds("sqrt rsqrt exp log sin cos tanh sigmoid reciprocal softmax log_softmax")
GIVE_POSITIONS = kinds("arange randperm nonzero argmax argmin argsort multinomial bucketize")
GIVE_POSITIONS_SECOND = kinds("topk sort max min")
KEEP_THE_DTYPE = kinds(
    "clone contiguous detach bitwise_not slice select unsqueeze squeeze view reshape flatten expand"
)
# A float64 operand with dimensions makes their result float64.
PROMOTE = kinds(
    "add sub rsub mul div neg clamp relu cat stack pad log abs sqrt tanh", prim="ListConstruct"
)
NEED_THE_WEIGHTS_DTYPE = kinds("_convolution linear conv1d conv2d conv3d")
# These fail on floating operands of two dtypes. Those that store take the dtype of their target.
NEED_ONE_DTYPE = NEED_THE_WEIGHTS_DTYPE | kinds(
    "_convolution_mode convolution conv_transpose1d conv_transpose2d conv_transpose3d bilinear "
    "layer_norm group_norm batch_norm instance_norm prelu lstm gru rnn_tanh rnn_relu matmul mm bmm "
    "mv dot inner addmm addbmm baddbmm einsum tensordot cross linalg_cross cdist lerp grid_sampler "
    "scaled_dot_product_attention cross_entropy_loss nll_loss_nd binary_cross_entropy "
    "embedding_bag linalg_solve linalg_solve_triangular linalg_lstsq cholesky_solve complex polar"
)
NORMALISE = kinds("layer_norm group_norm batch_norm instance_norm")
# These fail on a number that the dtype of their first input cannot hold.
FILL = kinds("masked_fill index_fill fill full_like new_full clamp clamp_min clamp_max")
STORE = kinds("index_put scatter scatter_add scatter_reduce index_add index_copy masked_scatter")
# Rounding an operand of these loses about as much as rounding their result does.
TOLERATE_ROUNDING = kinds(
    "add mul neg cat stack dropout clone contiguous repeat repeat_interleave index index_select",
    prim="ListConstruct",
)

# Ranks of results.
GIVE_DIMENSIONS = kinds(
    "arange randperm nonzero multinomial slice unsqueeze flatten cat stack repeat_interleave "
    "masked_select"
)
# If their first input has at least one dimension, so does their result.
KEEP_DIMENSIONS = kinds(
    "clone contiguous detach bitwise_not to add sub mul remainder floor_divide div clamp argsort "
    "sort topk"
)
# Their result has at least the dimensions of each input.
KEEP_THE_RANK = kinds(
    "contiguous clone detach dropout feature_dropout slice narrow transpose t permute cat "
    "softmax log_softmax cumsum flip roll pad gather index_select masked_fill where tril triu "
    "split chunk split_with_sizes repeat expand expand_as zeros_like ones_like bmm baddbmm addmm "
    "mm relu gelu silu hardtanh hardswish hardsigmoid leaky_relu elu softplus prelu glu"
)
REDUCE = kinds("sum mean amax amin var std norm linalg_vector_norm logsumexp")
