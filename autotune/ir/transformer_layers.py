"""In eval(), nn.TransformerEncoderLayer calls one operator. Families match its parts, so it is written out."""

import math
from typing import Any

from torch import Tensor, fx
from torch.nn import functional

from autotune.ir.fakes import Fakes, aten
from autotune.ir.nodes import arguments_of, origin_of
from autotune.ir.recorder import Recorder

BY_KEY = 1  # the `mask_type` of a padding mask. The others broadcast to the scores as they are.


def write_out_encoder_layers(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._transformer_encoder_layer_fwd.default):
        recorder = Recorder(graph, Fakes(node.meta["val"].fake_mode))
        recorder.origin = origin_of(node)
        with graph.inserting_before(node), recorder.recording():
            result = _encoder_layer(**recorder.tensors(arguments_of(node)))
        # What follows may count on the strides that were traced.
        if str(result.stride()) == str(node.meta["val"].stride()):
            node.replace_all_uses_with(recorder.nodes(result))
            graph.erase_node(node)
        else:
            for made in reversed(recorder.recorded):
                graph.erase_node(made)


def _encoder_layer(src: Tensor, embed_dim: int, use_gelu: bool, norm_first: bool, eps: float, **given: Any) -> Tensor:
    def norm(x: Tensor, number: int) -> Tensor:
        return functional.layer_norm(x, [embed_dim], given[f"norm_weight_{number}"], given[f"norm_bias_{number}"], eps)

    def attend(x: Tensor) -> Tensor:
        packed = functional.linear(x, given["qkv_weight"], given["qkv_bias"])
        q, k, v = packed.unflatten(-1, (3, given["num_heads"], -1)).permute(2, 0, 3, 1, 4).unbind()
        heads = _attention(q, k, v, given["mask"], given["mask_type"])
        return functional.linear(heads.transpose(1, 2).flatten(2), given["proj_weight"], given["proj_bias"])

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, given["ffn_weight_1"], given["ffn_bias_1"])
        hidden = functional.gelu(hidden) if use_gelu else functional.relu(hidden)
        return functional.linear(hidden, given["ffn_weight_2"], given["ffn_bias_2"])

    if norm_first:
        x = attend(norm(src, 1)) + src
        return feed_forward(norm(x, 2)) + x
    x = norm(attend(src) + src, 1)
    return norm(feed_forward(x) + x, 2)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, mask_type: int | None) -> Tensor:
    """The operator hides a key wherever the mask is not 0, also a mask of floats, and gives NaN for a row with none."""
    if mask is None:
        return functional.scaled_dot_product_attention(q, k, v)
    hidden = (mask[:, None, None] if mask_type == BY_KEY else mask) != 0
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(hidden, -math.inf).softmax(-1) @ v
