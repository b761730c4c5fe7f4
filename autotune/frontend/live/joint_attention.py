"""Attention in the joint graph of a training step: each pass is left as one stage can take it, and no score is saved.

Attention that is written out gets the form of FlashAttention, in plain operators:

    scores = f(q.float() @ k.float().mT)
    exponentials = (scores - scores.logsumexp(-1)).exp()
    weights = exponentials / exponentials.sum(-1)
    out = weights.to(v.dtype) @ v
    d_scores = weights * (d_out.float() @ v.float().mT - (d_out.float() * out.float()).sum(-1))

The backward computes the weights again from the two saved statistics. The sum is 1 but in a row that a finite fill
hides wholly.

`f` stays as the model wrote it, and its derivative as autograd did. Both work in float32, so that the passes agree on
the scores whether a kernel or PyTorch runs either.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autotune.frontend.live.joint_nodes import (
    SHAPE_ONLY,
    Builder,
    count_of,
    gather_after,
    is_backward,
    recompute,
    recompute_masks,
    recompute_moves,
    reshapes,
    save,
)
from autotune.ir.fakes import aten
from autotune.ir.graph import FUSED_ATTENTION
from autotune.ir.nodes import are_alike, arguments_of, name_of, shape_of
from autotune.ir.pointwise import has_formula
from autotune.kernels.attention.backward_knobs import takes_heads

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def keep_attention_whole(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        fused = FUSED_ATTENTION.fullmatch(str(node.target))
        if fused and fused["backward"] and not arguments_of(node)["dropout_p"]:
            _prepare_fused(node)
        elif node.target is aten._softmax_backward_data.default and (found := _WrittenOut.at(node)):
            found.rewrite()
    graph.eliminate_dead_code()


def _prepare_fused(backward: Any) -> None:
    """Without dropout, all that the backward needs of the forward is its result and its log-sum-exp."""
    given, build = arguments_of(backward), Builder(backward)

    def unread(node: Any) -> Any:
        is_picked = node.target is operator.getitem and FUSED_ATTENTION.fullmatch(str(node.args[0].target))
        if not is_picked or node.args[1] < 2:
            return node
        if isinstance(fake := node.meta.get("val"), torch.Tensor):
            return build(aten.new_empty.default, backward.args[0], build.sizes(fake), dtype=fake.dtype)
        return build.size(fake)

    backward.args = fx.map_arg(backward.args, unread)
    if _has_kernel(given["query"], given["value"]):
        recompute_moves(given[name] for name in ("query", "key", "value"))
        recompute_masks(filter(None, [given.get("attn_mask", given.get("attn_bias"))]))
        gather_after(list(backward.users))


@dataclass(frozen=True)
class _WrittenOut:
    scoring: Any  # Q times K
    steps: list[Any]  # from there to the softmax, with all that the derivative reads of them
    softmax: Any
    mixing: Any  # the weights times V
    d_weights: Any
    softmax_backward: Any
    derivative: list[Any]  # from there to the last two products
    gradients: dict[str, Any]  # the products that give those of Q, of K's transpose, and of V

    @staticmethod
    def at(softmax_backward: Any) -> "_WrittenOut | None":
        softmax, d_weights = _source(softmax_backward.args[1]), _source(softmax_backward.args[0])
        if softmax.target is not aten._softmax.default or d_weights.target is not aten.bmm.default:
            return None
        if (softmax.args[1] + 1) % softmax.meta["val"].dim():
            return None
        _, readers = _spread(softmax, _keeps_values)
        mixing = next((each for each in readers if each.target is aten.bmm.default and not is_backward(each)), None)
        scoring = next(_products_behind(softmax.args[0]), None)
        if not (
            mixing and scoring and _source(mixing.args[0]) is softmax and _has_kernel(scoring.args[-2], mixing.args[1])
        ):
            return None
        # Only the gradients of Q, K and V may come of it: not the weights themselves, nor a bias's gradient.
        derivative, ends = _spread(softmax_backward, _is_by_element)
        steps, scored = _spread(scoring, lambda node: _is_by_element(node) and node not in derivative)
        gradients = {
            "q": _product_among(ends, 0, _transposes(scoring.args[-1])),
            "k": _product_among(ends, 1, _transposes(scoring.args[-2])),
            "v": _product_among((it for each in readers for it in each.users), 0, [d_weights.args[0]]),
        }
        gradients = {name: product for name, product in gradients.items() if product}
        own = {mixing, softmax_backward, *_transposes(mixing.args[0])}
        is_closed = (
            set(ends) <= {*gradients.values()}
            and set(scored) <= {softmax, *derivative}
            and set(readers) <= own
            and all({*each.users} <= {gradients.get("v")} for each in _transposes(mixing.args[0]))
            and d_weights.args[1] in _transposes(mixing.args[1])
            and shape_of(scoring) == shape_of(mixing.args[0]) == shape_of(d_weights)
            and shape_of(scoring)[-1] == shape_of(softmax)[-1] != "1"
            and scoring.meta["val"].dtype == mixing.meta["val"].dtype
        )
        found = _WrittenOut(scoring, steps, softmax, mixing, d_weights, softmax_backward, derivative, gradients)
        return found if is_closed else None

    def rewrite(self) -> None:
        half, pairs = self.mixing.meta["val"].dtype, self.scoring.meta["val"]
        before = set(self.scoring.graph.nodes)
        build = Builder(self.scoring)
        q, k = build.dense(self.scoring.args[-2]), build.dense(build.transposed(self.scoring.args[-1]))
        products, given = build.product_of_rows(q, k), {"alpha": 1, "beta": 0} | arguments_of(self.scoring)
        if given["alpha"] != 1:
            products = build(aten.mul.Tensor, products, given["alpha"])
        if given["beta"]:
            products = build(aten.add.Tensor, products, given["self"], alpha=given["beta"])
            recompute_masks([given["self"]])
        copies = {self.scoring: products}
        _copy_widened(self.steps, copies)

        build = Builder(self.mixing)
        v, scores = build.dense(self.mixing.args[1]), build.shaped_like(copies[self.softmax.args[0]], pairs)
        log_sum_exp = build(aten.logsumexp.default, scores, [-1], True)
        exponentials = build(aten.exp.default, build(aten.sub.Tensor, scores, log_sum_exp))
        total = build(aten.sum.dim_IntList, exponentials, [-1], True)
        weights = build(aten.div.Tensor, exponentials, total)
        self.mixing.args = (rounded := build.cast(weights, half)), v
        recompute(node for node in self.scoring.graph.nodes if node not in before)
        save(log_sum_exp), save(total)
        recompute_moves([q, k, v])
        inner = [*self.steps, *self.derivative]
        sides = {each for node in inner for each in node.all_input_nodes} - {
            self.scoring,
            self.softmax_backward,
            *inner,
        }
        recompute_masks(sides)

        build = Builder(self.softmax_backward)
        d_out, out = build.dense(self.d_weights.args[0]), build.read_back(self.mixing)
        row_sums = build(aten.sum.dim_IntList, build(aten.mul.Tensor, *map(build.cast, (d_out, out))), [-1], True)
        d_scores = build(aten.mul.Tensor, weights, build(aten.sub.Tensor, build.product_of_rows(d_out, v), row_sums))
        copies[self.softmax_backward] = build.shaped_like(d_scores, self.softmax_backward.meta["val"])
        _copy_widened(self.derivative, copies)

        last = max(each for name, each in self.gradients.items() if name != "v")
        build = Builder(last)
        d_products = build.cast(copies[last.args[last is self.gradients.get("k")]], half)
        factors = {
            "q": lambda: (d_products, k),
            "k": lambda: (build.transposed(d_products), q),
            "v": lambda: (build.transposed(rounded), d_out),
        }
        results = {name: build(aten.bmm.default, *factors[name]()) for name in self.gradients}
        for name, old in self.gradients.items():
            new = build.dense(build.transposed(results[name])) if name == "k" else results[name]
            new.meta["val"] = old.meta["val"]  # whose memory its views have
            old.replace_all_uses_with(new)
        gather_after([results[name] for name in "qvk" if name in results])  # dK may need a copy that transposes it


def _copy_widened(nodes: Iterable[Any], copies: dict[fx.Node, Any]) -> None:
    """Adds a copy of each node, on the copies of its operands. Those are in float32, and casts leave them so."""
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: copies.get(each, each))
        is_idle = name_of(node) in ("detach", "alias", "to_copy") and _keeps_values(node)
        copies[node] = (
            args[_overwrites(node)] if is_idle or _overwrites(node) else Builder(node)(node.target, *args, **kwargs)
        )


def _has_kernel(q: Any, v: Any) -> bool:
    """Elsewhere PyTorch runs the backward, and is faster with what it saves by itself."""
    fake, sizes = q.meta["val"], [each.meta["val"].shape[-1] for each in (q, v)]
    is_hopper = not fake.is_cuda or torch.cuda.get_device_capability(fake.device) == (9, 0)
    is_half = fake.dtype in (torch.bfloat16, torch.float16)
    return is_hopper and is_half and all(str(size).isdigit() for size in sizes) and takes_heads(*map(int, sizes))


def _keeps_values(node: Any) -> bool:
    is_cast = node.target is aten._to_copy.default
    return reshapes(node) or (is_cast and all(each.meta["val"].dtype in _FLOATS for each in (node, node.args[0])))


def _is_by_element(node: Any) -> bool:
    """A model that casts its scores to another type, such as float8, means their rounding."""
    is_known = reshapes(node) or _overwrites(node) or has_formula(name_of(node)) or name_of(node) in SHAPE_ONLY
    return is_known and bool(count_of(node)) and node.meta["val"].dtype in (*_FLOATS, torch.bool)


def _overwrites(node: Any) -> bool:
    """As the backward of an operation in place does."""
    return node.target is aten.copy.default and are_alike(node, node.args[1])


def _source(node: Any) -> Any:
    while _keeps_values(node):
        node = node.args[0]
    return node


def _spread(start: Any, follows: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    """In order, the nodes of the start's size that come of it by such steps, and the others that read it or those."""
    found, readers = [start], list[Any]()
    for node in found:
        for user in node.users:
            if user not in found and user.target is not aten.sym_size.int:
                (found if count_of(user) == count_of(start) and follows(user) else readers).append(user)
    return sorted(found[1:]), readers


def _products_behind(scores: Any) -> Iterator[Any]:
    nodes = [scores]
    for node in nodes:
        if node.target in (aten.bmm.default, aten.baddbmm.default):
            yield node
        elif _is_by_element(node):
            nodes += [each for each in node.all_input_nodes if count_of(each) == count_of(scores) and each not in nodes]


def _transposes(node: Any) -> list[Any]:
    return [user for user in node.users if user.target is aten.transpose.int and user.args[1:] == (1, 2)]


def _product_among(nodes: Iterable[Any], place: int, others: list[Any]) -> Any:
    """The product that has one of the others as its factor, opposite that place."""
    return next((each for each in nodes if each.target is aten.bmm.default and each.args[1 - place] in others), None)
