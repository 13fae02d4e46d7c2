"""The fused ops that PyTorch's own transformer layers call in inference, when `torch.compile` traces them."""

import math
from typing import Any

import torch
from torch.nn import functional

from scheduler.frontends.aten.call import decomposition

_KEY_PADDING = 1  # PyTorch's number for a mask of shape (batch, keys).


@decomposition("_native_multi_head_attention")
def multi_head_attention(q: Any, k: Any, v: Any, width: int, heads: int, *options: Any) -> Any:
    """Any element of the mask that is not zero hides its key."""
    weight, bias, out_weight, out_bias, mask, needs_weights, averages, mask_type = options
    q, k, v = (
        functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2)
        for each in zip((q, k, v), weight.chunk(3), bias.chunk(3), strict=True)
    )
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING and mask.ndim == 2 else mask) == 0
    if needs_weights:
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        weights = torch.softmax(scores if mask is None else torch.where(mask, scores, -math.inf), -1)
        y, weights = weights @ v, weights.mean(1) if averages else weights
    else:
        y, weights = functional.scaled_dot_product_attention(q, k, v, mask), q.new_empty(0)
    return functional.linear(y.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@decomposition("_transformer_encoder_layer_fwd")
def encoder_layer(x: Any, width: int, heads: int, *options: Any) -> Any:
    projections, (uses_gelu, norms_first, epsilon), (mask, mask_type) = (
        options[:4],
        options[4:7],
        options[15:],
    )
    first_norm, second_norm, widening, narrowing = (options[at : at + 2] for at in range(7, 15, 2))

    def attend(x: Any) -> Any:
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        wide = functional.linear(x, *widening)
        return functional.linear(functional.gelu(wide) if uses_gelu else wide.relu(), *narrowing)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x
