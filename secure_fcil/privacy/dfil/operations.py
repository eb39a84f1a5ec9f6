"""Which of torch's operations may stand between a record and the noise. One that is not listed is refused."""

from typing import Any

_GROUPS = (
    # Views and copies
    "alias as_strided cat clone constant_pad_nd copy diag_embed diagonal expand fill flip gather index "
    "index_add index_copy index_put index_select lift_fresh masked_fill permute repeat reshape_alias roll "
    "scatter scatter_add select select_scatter slice slice_scatter split split_with_sizes squeeze stack t "
    "to_copy transpose tril triu unbind unfold unsafe_split unsafe_split_with_sizes unsafe_view unsqueeze "
    "view where zero",
    # Arithmetic
    "add addcdiv addcmul addbmm addmm addmv addr baddbmm bmm cumprod cumsum div dot lerp logaddexp "
    "logcumsumexp logsumexp mean mm mul mv neg pow prod reciprocal rsqrt rsub sqrt std std_mean sub sum "
    "trilinear var var_mean",
    # Functions of one value
    "asinh atan celu cos cosh elu erf erfc exp exp2 expm1 gelu glu log log10 log1p log2 log_sigmoid_forward "
    "mish sigmoid silu sin sinh softplus tanh",
    # Linear layers on grids
    "adaptive_avg_pool2d adaptive_avg_pool3d avg_pool2d avg_pool3d channel_shuffle col2im convolution "
    "im2col pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d",
    # Normalisation and recurrence
    "batch_norm_no_update cudnn_batch_norm fused_rms_norm linalg_vector_norm log_softmax mkldnn_rnn_layer "
    "native_batch_norm native_batch_norm_legit_no_training native_group_norm native_layer_norm safe_softmax "
    "softmax",
)
_SMOOTH = frozenset(" ".join(_GROUPS).split())
_SMOOTH_FAMILIES = ("upsample_", "scaled_dot_product_")
_SOFTPLUS_THRESHOLD = 16  # Beyond it, the switch to a straight line is below float32's resolution.

_FIXES = {
    "Use tanh or a sigmoid to bound values, or remove it.": "clamp",
    "Use GELU, SiLU or tanh.": "relu prelu rrelu hard softshrink threshold elu softplus",
    "Use average pooling, a mean or logsumexp.": "max min topk sort median kthvalue",
    "Use a square, or sqrt(x * x + c) with a constant c > 0.": "abs linalg_vector_norm",
}

SHAPE_ONLY = frozenset(
    {"empty_like", "full_like", "ones_like", "zeros_like", "new_empty", "new_full", "new_ones", "new_zeros"}
)
"""These read a tensor's shape and type, and none of its values."""


def is_smooth(name: str, arguments: dict[str, Any]) -> bool:
    """Whether the operation is continuously differentiable wherever its derivative is finite.

    The length of a vector counts as smooth, since L2 normalisation needs it; its kink is the origin alone.
    """
    match name:
        case "elu":
            return arguments["alpha"] * arguments["input_scale"] == 1
        case "softplus":
            return arguments["threshold"] >= _SOFTPLUS_THRESHOLD
        case "div":
            return arguments.get("rounding_mode") is None
        case "scatter":
            return arguments.get("reduce") is None
        case "linalg_vector_norm":
            vectors = arguments["self"]
            sizes = [vectors.shape[dim] for dim in arguments["dim"] or range(vectors.ndim)]
            return arguments["ord"] == 2 and any(size > 1 for size in sizes)
    return name in _SMOOTH or name.startswith(_SMOOTH_FAMILIES)


def fix_for(name: str) -> str:
    for fix, parts in _FIXES.items():
        if any(part in name for part in parts.split()):
            return fix
    return "Replace it with a smooth function, or apply it after the noise."
