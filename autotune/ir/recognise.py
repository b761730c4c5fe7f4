"""AOTAutograd takes `linear`, `conv2d`, the norms and others apart. Families match those, so they are put together."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.nodes import arguments_of, is_view, name_of, shape_of

_Rewrite = Callable[..., None]  # given a node, and its arguments by name
REWRITES: dict[str, _Rewrite] = {}
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def recognise_operators(graph: fx.Graph) -> None:
    """A node stays as it is if the model itself called that operator."""
    used = {node for node in graph.nodes if node.users}
    for node in list(graph.nodes):
        is_view(node)
    for node in list(graph.nodes):
        if (rewrite := REWRITES.get(_operator(node))) and _is_lowered(node) and not node._erased:
            rewrite(node, **{"x" if name in ("self", "input") else name: it for name, it in arguments_of(node).items()})
    for node in reversed(graph.nodes):
        if node in used and not node.users and node.op == "call_function" and not node.is_impure():
            graph.erase_node(node)


def rewrites(names: str) -> Callable[[_Rewrite], _Rewrite]:
    def register(rewrite: _Rewrite) -> _Rewrite:
        REWRITES.update(dict.fromkeys(names.split(), rewrite))
        return rewrite

    return register


@rewrites("convolution")
def _convolution(node: Any, *, transposed: bool, output_padding: Any, dilation: Any, groups: int, **given: Any) -> None:
    rank = given["weight"].meta["val"].dim() - 2
    if transposed:
        target = aten.conv_transpose1d.default if rank == 1 else getattr(aten, f"conv_transpose{rank}d").input
        _become(node, target, *given.values(), output_padding, groups, dilation)
    else:
        _become(node, getattr(aten, f"conv{rank}d").default, *given.values(), dilation, groups)


@rewrites("mm addmm")
def _product(node: Any, x: Any, mat2: Any, mat1: Any = None, alpha: float = 1, beta: float = 1) -> None:
    """The leading dimensions of the left side were folded into one."""
    left, bias = (x, None) if mat1 is None else (mat1, x)
    is_linear = mat2.target is aten.t.default and _is_lowered(mat2)
    if (alpha, beta) != (1, 1) or (bias is not None and not is_linear):
        return
    if (result := _reshaped(node)) and shape_of(result)[:-1] == shape_of(source := _unreshaped(left))[:-1]:
        node, left = result, source
    if is_linear:
        _become(node, aten.linear.default, left, mat2.args[0], bias)
    else:
        _become(node, aten.matmul.default, left, mat2)


@rewrites("bmm")
def _batched_product(node: Any, x: Any, mat2: Any) -> None:
    """Both sides were expanded to one batch, which was folded."""
    sides, result = [_unreshaped(x), _unreshaped(mat2)], _reshaped(node)
    if result and all(side.target is aten.expand.default and _is_lowered(side) for side in sides):
        _become(result, aten.matmul.default, *(side.args[0] for side in sides))


@rewrites("_unsafe_view")
def _copying_reshape(node: Any, x: Any, size: Any) -> None:
    if x.target is aten.clone.default and len(x.users) == 1:
        _become(node, aten.reshape.default, x.args[0], size)
    else:
        node.target = aten.view.default


@rewrites("clone")
def _contiguous(node: Any, x: Any, memory_format: Any) -> None:
    if _called(node) == "contiguous":
        _become(node, aten.contiguous.default, x, memory_format=memory_format)


@rewrites("_to_copy")
def _cast(node: Any, x: Any, dtype: Any, **others: Any) -> None:
    if dtype not in (None, x.meta["val"].dtype) and not any(others.values()):
        _become(node, aten.to.dtype, x, dtype)


@rewrites("_softmax _log_softmax")
def _softmax(node: Any, x: Any, dim: int, half_to_float: bool) -> None:
    _become(node, getattr(aten, name_of(node)).int, x, dim, torch.float32 if half_to_float else None)


@rewrites("native_layer_norm _fused_rms_norm max_pool2d_with_indices max_pool3d_with_indices")
def _with_extra_results(node: Any, **given: Any) -> None:
    name = name_of(node).removeprefix("native_").removeprefix("fused_").removesuffix("_with_indices")
    _first_result_becomes(node, getattr(aten, name).default, *given.values())


@rewrites("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(node: Any, **given: Any) -> None:
    _become(node, getattr(aten, name_of(node)).default, *given.values())


@rewrites("native_group_norm")
def _group_norm(node: Any, x: Any, weight: Any, bias: Any, group: int, eps: float, **sizes: Any) -> None:
    _first_result_becomes(node, aten.group_norm.default, x, group, weight, bias, eps)


@rewrites("_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training")
def _batch_norm(node: Any, x: Any, weight: Any, bias: Any, momentum: float, eps: float, **given: Any) -> None:
    """The functional one returns its new statistics, which are copied into the buffers at the end."""
    buffers, results = [given.get("running_mean"), given.get("running_var")], _results(node)
    if buffers == [None, None] and results.keys() == {0}:
        _instance_norm(results[0], x, weight, bias, momentum, eps)
    if name_of(node).endswith("functional"):
        copies = [[*_as_stored(results[at]).users] if at in results else [] for at in (3, 4)]
        for buffer, users in zip(buffers, copies, strict=True):
            is_copied = len(users) == 1 and users[0].target is aten.copy_.default and users[0].args[0] is buffer
            if not is_copied or buffer.users.keys() != {node, *users} or results.keys() - {1, 2} != {0, 3, 4}:  # type: ignore[union-attr]
                return
        for at, [copy] in enumerate(copies, 3):
            node.graph.erase_node(copy)
            if (cast := _as_stored(results[at])) is not results[at]:
                node.graph.erase_node(cast)
    training = given.get("training", False)
    if training and results.keys() & {1, 2}:  # for a backward
        for pick in [user for user in node.users if user.args[1] > 2]:
            node.graph.erase_node(pick)
        node.meta["val"] = node.meta["val"][:3]
        _become(node, aten.native_batch_norm.default, x, weight, bias, *buffers, training, momentum, eps)
        return
    _first_result_becomes(node, aten.batch_norm.default, x, weight, bias, *buffers, training, momentum, eps, True)


def _as_stored(statistic: Any) -> Any:
    """A new running statistic, after its cast to a buffer in half precision."""
    users = list(statistic.users)
    return users[0] if len(users) == 1 and users[0].target is aten._to_copy.default else statistic


def _instance_norm(normed: Any, x: Any, weight: Any, bias: Any, momentum: float, eps: float) -> None:
    """The batch was folded into the channels of a BatchNorm, whose weights were repeated."""
    result, given = _reshaped(normed), [each for each in (weight, bias) if each is not None]
    if not result or x.target not in _RESHAPES or any(each.target is not aten.repeat.default for each in given):
        return
    source, shape = x.args[0], shape_of(result)
    is_folded = len(shape) > 2 and shape_of(source) == shape and shape_of(x)[:1] + shape_of(x)[2:] == ["1", *shape[2:]]
    if is_folded and all(shape_of(each.args[0]) == shape[1:2] for each in given):
        affine = (each and each.args[0] for each in (weight, bias))
        _become(result, aten.instance_norm.default, source, *affine, None, None, True, momentum, eps, True)


@rewrites("nll_loss_forward nll_loss2d_forward")
def _loss(node: Any, x: Any, **given: Any) -> None:
    is_fused = x.target is aten.log_softmax.int and _called(x) == "cross_entropy" and x.args[2] is None
    loss, scores = (aten.cross_entropy_loss, x.args[0]) if is_fused else (aten.nll_loss_nd, x)
    _first_result_becomes(node, loss.default, scores, *given.values())


@rewrites(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
def _attention(node: Any, query: Any, key: Any, value: Any, scale: float | None, **given: Any) -> None:
    rest = given.get("attn_mask", given.get("attn_bias")), given["dropout_p"], given["is_causal"]
    options = {"scale": scale, "enable_gqa": shape_of(query)[-3] != shape_of(key)[-3]}
    _first_result_becomes(node, aten.scaled_dot_product_attention.default, query, key, value, *rest, **options)


@rewrites("native_dropout")
def _dropout(node: Any, x: Any, p: float, train: bool | None) -> None:
    _first_result_becomes(node, aten.dropout.default, x, p, train is not False)


def _called(node: fx.Node) -> str:
    """The name of the function that the model called, where Dynamo or torch.export noted it."""
    called = node.meta.get("source_fn_stack") or [node.meta.get("torch_fn") or ("", "")]
    return str(getattr(called[-1][1], "__name__", called[-1][1])).rpartition(".")[2]


def _operator(node: fx.Node) -> str:
    return str(node.target).rpartition(".")[0].removeprefix("aten.")


def _is_lowered(node: fx.Node) -> bool:
    return not node.meta.get("is_as_written") and _called(node) != _operator(node)


def _become(node: Any, target: Any, *args: Any, **kwargs: Any) -> None:
    node.target, node.args, node.kwargs = target, args, kwargs
    node.meta |= {"is_view": False, "is_as_written": True}


def _results(node: Any) -> dict[int, Any]:
    """The node's results that are used, by their positions."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem and user.users}


def _first_result_becomes(node: Any, target: Any, *args: Any, **kwargs: Any) -> None:
    """Makes the node that operator, unless another of its results is used too, as one is for a backward."""
    if (results := _results(node)).keys() == {0}:
        node.meta["val"] = results[0].meta["val"]
        results[0].replace_all_uses_with(node)
        for user in [user for user in node.users if user.target is operator.getitem]:
            node.graph.erase_node(user)
        _become(node, target, *args, **kwargs)


def _reshaped(node: Any) -> Any:
    """The node's only user, if that unfolds it again."""
    users = list(node.users)
    is_unfolded = len(users) == 1 and users[0].target in _RESHAPES and _is_lowered(users[0])
    return users[0] if is_unfolded else None


def _unreshaped(node: Any) -> Any:
    is_folded = node.target in (*_RESHAPES, aten.reshape.default) and _called(node) not in ("view", "reshape")
    return node.args[0] if is_folded else node
