"""Transformer Engine's C++ extension in plain torch, with its names, its arguments and its preconditions.

Only the kernels that a run reaches are here. `engine.py` makes them into the module that the engine imports.
"""

import torch

from tests.simulation.card import DeviceFault

_DTYPES = {"kFloat32": torch.float32, "kBFloat16": torch.bfloat16, "kFloat16": torch.half}
_AXES = {"S": (1, 2, 0, 3), "B": (0, 2, 1, 3), "T": (0, 2, 1, 3)}  # from a layout to [batch, heads, tokens, channels]


def _require(condition, what):
    if not condition:
        raise DeviceFault(f"Transformer Engine's kernel needs {what}.")


def _dense(*tensors):
    """These kernels take a pointer and a shape, so they would read other numbers and say nothing."""
    _require(all(each is None or each.is_contiguous() for each in tensors), "contiguous tensors")


def generic_gemm(a, flips_a, b, flips_b, out, quantizer, dtype, bias, _type, gelu, _in, is_grad, *more, **_):
    _dense(a, b, out)
    _require(a.dtype == b.dtype, "factors of one type")
    assert quantizer is None and not gelu, "not simulated"
    accumulates = more[2]
    left, right = (each.flatten(0, -2).float() for each in (b, a))
    product = (left.T if flips_b else left) @ (right.T if flips_a else right)
    shape = (len(product), product.size(1)) if flips_b else (*b.shape[:-1], product.size(1))
    out = torch.empty(shape, dtype=_DTYPES[dtype.name] if dtype else a.dtype) if out is None else out
    _require(out.shape == shape and (not dtype or out.dtype == _DTYPES[dtype.name]), "an output like its result")
    product = product if bias is None or is_grad else product + bias
    out.copy_(product.view(shape) + out if accumulates else product.view(shape))
    return out, left.sum(0).to(out.dtype) if is_grad and bias is not None else None, None, None


def te_general_grouped_gemm(a, flips_a, b, flips_b, outs, dtype, splits, biases, _type, is_one, _gelu, is_grad, *more):
    outs = outs[0].flatten(0, -2).split(splits) if is_one else outs
    for right, left, out, bias in zip(a, b, outs, biases, strict=True):
        options = None, dtype, bias if bias.numel() else None, None, False, None, is_grad, *more
        if (by_bias := generic_gemm(right, flips_a, left, flips_b, out, *options)[1]) is not None:
            bias.copy_(by_bias)
    return biases


def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, margin, is_zero_centered, *, centers=True):
    _dense(x, weight, bias)
    mean = x.float().mean(-1) if centers else None
    x = x.float() - mean[..., None] if centers else x.float()
    scale = (x.square().mean(-1) + eps).rsqrt()
    y = x * scale[..., None] * (weight.float() + is_zero_centered) + (0 if bias is None else bias)
    return y.to(_DTYPES[dtype.name]) if out is None else out.copy_(y), mean, scale


def rmsnorm_fwd(x, weight, *more):
    return layernorm_fwd(x, weight, None, *more, centers=False)


def layernorm_bwd(gradient, x, mean, scale, weight, margin, is_zero_centered):
    by_output, scale = gradient.reshape(-1, len(weight)).float(), scale.reshape(-1, 1)
    unit = (x.reshape(by_output.shape).float() - (0 if mean is None else mean.reshape(-1, 1))) * scale
    by_unit = by_output * (weight.float() + is_zero_centered)
    by_x = by_unit - unit * (by_unit * unit).mean(-1, True) - (0 if mean is None else by_unit.mean(-1, True))
    by_weight, by_bias = (by_output * unit).sum(0), by_output.sum(0)
    return (by_x * scale).view(x.shape).to(x.dtype), by_weight.to(weight.dtype), by_bias.to(weight.dtype)


def rmsnorm_bwd(gradient, x, *more):
    return layernorm_bwd(gradient, x, None, *more)[:2]


def fused_rope_forward(x, angles, starts, layout, is_interleaved, bounds, cp_size, cp_rank, *, sign=1):
    _require(angles.shape[1:-1] == (1, 1) and angles.dtype == torch.float32, "angles of [tokens, 1, 1, width] in fp32")
    _require(len(x) * cp_size <= len(angles) and angles.size(-1) <= x.size(-1), "an angle for each token")
    assert (layout.name, is_interleaved, starts, cp_size) == ("NVTE_SBHD", False, None, 1), "not simulated"
    angles, (turning, rest) = sign * angles[: len(x)], x.float().tensor_split([angles.size(-1)], -1)
    first, second = turning.chunk(2, -1)
    turned = turning * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return torch.cat([turned, rest], -1).to(x.dtype)


def fused_rope_backward(gradient, angles, *more):
    return fused_rope_forward(gradient, angles, None, *more, sign=-1)


def has_fused_attention(_training, dtype, _kv_type, layout, _bias, mask, _softmax, dropout, *sizes):
    """As `nvte_get_fused_attn_backend` decides for an H100 and cuDNN 9.14."""
    _heads, _groups, _queries, _keys, width, _value_width, reach, *_ = sizes
    if dropout and (reach >= 0 or "PADDING" in mask.name):
        return False
    return dtype.name in ("kBFloat16", "kFloat16") and width % 8 == 0 and width <= 256


def _by_head(layout, *tensors):
    axes, is_packed = _AXES[layout.name[5]], layout.name[5] == "T"
    return [(each[None] if is_packed else each).permute(axes).float() for each in tensors]


def _like(layout, by_head, like):
    """The inverse of `_by_head`. It adds up the heads that share their keys."""
    axes = _AXES[layout.name[5]]
    summed = by_head.unflatten(1, (like.size(-2), -1)).sum(2).permute([axes.index(axis) for axis in range(4)])
    return torch.empty(like.shape, dtype=like.dtype).copy_(summed.reshape(like.shape))


def _scores(scale, layout, mask, window, bounds, q, k, v):
    _require(bounds.dtype == torch.int32, "cumulative lengths in int32")
    q, k, v = _by_head(layout, q, k, v)
    k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
    queries, keys = torch.arange(q.size(2)), torch.arange(k.size(2))
    behind = queries[:, None] - keys + (len(keys) - len(queries)) * ("BOTTOM_RIGHT" in mask.name)
    hidden = ((behind < 0) & ("CAUSAL" in mask.name)) | ((behind > window[0]) & (window[0] >= 0))
    assert ("PADDING" in mask.name) == (layout.name[5] == "T"), "not simulated"
    if "PADDING" in mask.name:
        _require(bounds[-1] == len(queries), "examples that fill the sequence")
        example = torch.bucketize(queries, bounds.long(), right=True)
        hidden |= example[:, None] != example
    return (q @ k.mT * scale).masked_fill_(hidden, -torch.inf), q, k, v


def fused_attn_fwd(longest, _keys, _training, scale, dropout, _fill, layout, _bias, mask, _softmax, window, *more):
    bounds, _, q, k, v = more[:5]
    assert not dropout, "not simulated"
    _require(bounds.diff().max() <= longest, "the length of the longest example")
    scores, *_, values = _scores(scale, layout, mask, window, bounds, q, k, v)
    seed = torch.zeros(2, dtype=torch.long)
    return [_like(layout, scores.softmax(-1) @ values, q), scores.logsumexp(-1, keepdim=True), seed]


def fused_attn_bwd(_queries, _keys, scale, _dropout, _fill, layout, _bias, mask, _softmax, window, _fixed, *more):
    """From the given sums and output, which under context parallelism cover more keys than these."""
    bounds, _, q, k, v, output, gradient, _, _, (log_sums, *_) = more[:10]
    _dense(output, gradient, log_sums)
    scores, queries, keys, values = _scores(scale, layout, mask, window, bounds, q, k, v)
    output, gradient = _by_head(layout, output.view(q.shape), gradient.view(q.shape))
    weights = (scores - log_sums.view(*scores.shape[:-1], 1)).exp_()
    by_scores = weights * (gradient @ values.mT - (gradient * output).sum(-1, keepdim=True)) * scale
    gradients = by_scores @ keys, by_scores.mT @ queries, weights.mT @ gradient
    return [*(_like(layout, *each) for each in zip(gradients, (q, k, v), strict=True)), None, None]


def multi_tensor_l2norm(_chunk, _flag, lists, per_tensor):
    _dense(*lists[0])
    return torch.stack([each.float().square().sum() for each in lists[0]]).sum().sqrt()[None], None


def multi_tensor_scale(_chunk, _flag, lists, factor):
    for source, target in zip(*lists, strict=True):
        _dense(source, target)
        target.copy_(source * factor)


def multi_tensor_adam(_chunk, _flag, lists, lr, beta1, beta2, eps, step, is_decoupled, corrects_bias, decay):
    assert is_decoupled, "not simulated"
    first, second = (1 - beta**step if corrects_bias else 1 for beta in (beta1, beta2))
    for gradient, weight, mean, square in zip(*lists, strict=True):
        _dense(gradient, weight, mean, square)
        mean.lerp_(gradient.float(), 1 - beta1)
        square.lerp_(gradient.float().square(), 1 - beta2)
        weight.sub_(lr * (mean / first / ((square / second).sqrt() + eps) + decay * weight))
