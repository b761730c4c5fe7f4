"""A training step, run on the side: on copies of a call's arguments, and leaving no trace in the process."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn import attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.build.cache import private_folder
from autotune.measure.gate.compare import identical
from autotune.measure.gate.draws import as_if_trained, takes_draws
from autotune.measure.gate.wide import _own_type, _own_types, widen, widened
from autotune.measure.interception import Interception
from autotune.runtime.attention import GAP, backward_by_cudnn

ALONE = 2  # outputs, the smallest, that each get a backward of their own
GRADIENT = "the gradient of "
_ATTENTION = torch.nn.functional.scaled_dot_product_attention


@dataclass(frozen=True)
class Step:
    arguments: Sequence[Any]
    names: Sequence[str]
    devices: Collection[torch.device]
    turn: int = 0  # which outputs have a tangent: a loss's gradient would be lost beside that of its logits
    saves_in_files: bool = False

    def run(
        self, forward: Callable[..., Any], around: Callable[[], Any], wide: torch.dtype | None, *, zeros: bool
    ) -> tuple[dict[str, Tensor], bool]:
        """Its outputs, what it leaves in its inputs, and their gradients, by name. And whether a turn follows.

        Both passes run in the context that `around` gives. With `zeros`, those are the other outputs' tangents.
        """
        with _isolated(self.devices), _saving_in_files() if self.saves_in_files else _saving_in_memory():
            leaves, given = _leaves_and_arguments(self.arguments, wide)
            nodes = [getattr(each, "grad_fn", None) for each in given]
            with around():
                outputs = tensors_in(forward(*given))
            results = {f"output {at}": each.detach() for at, each in enumerate(outputs)} | dict(self._left_in(given))
            outputs += [it for it, node in zip(given, nodes, strict=True) if node and it.grad_fn is not node]
            roots = sorted((each for each in outputs if each.requires_grad), key=torch.numel)
            chosen = range(self.turn, self.turn + 1 if self.turn < ALONE else len(roots))
            pairs = [(it, _tangent(it, at, at in chosen)) for at, it in enumerate(roots) if zeros or at in chosen]
            wanted = {name: it for name, it in zip(self.names, leaves, strict=True) if getattr(it, "requires_grad", 0)}
            if pairs:
                with around():
                    results |= _gradients(pairs, wanted)
        return results, chosen.stop < len(roots)

    def _left_in(self, copies: Sequence[Any]) -> Iterator[tuple[str, Tensor]]:
        """The copy of an input that has not changed need not be kept."""
        for name, own, copy in zip(self.names, self.arguments, copies, strict=True):
            if torch.is_tensor(own):
                yield f"what it leaves in {name}", own.detach() if identical(own, copy) else copy.detach().clone()


def _gradients(pairs: Sequence[tuple[Tensor, Tensor]], leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Given tensors and not their edges, autograd would leave the function modes, which a checkpoint needs again."""
    ends, starts = [get_gradient_edge(end) for end, _ in pairs], list(map(get_gradient_edge, leaves.values()))
    found = torch.autograd.grad(ends, starts, [tangent for _, tangent in pairs], allow_unused=True)
    return {
        GRADIENT + name: torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
    }


def _saving_in_memory() -> saved_tensors_hooks:
    """The hooks around it, such as a checkpoint's, then see nothing."""
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


@contextlib.contextmanager
def _saving_in_files() -> Iterator[None]:
    """A full disk raises an error, where a lack of the host's memory would end the user's process."""
    numbers = itertools.count()

    def pack(tensor: Tensor) -> tuple[Path, torch.dtype]:
        with _disable_current_modes():
            torch.save(tensor.detach(), path := folder / str(next(numbers)))
        return path, _own_type(tensor)

    def unpack(packed: tuple[Path, torch.dtype]) -> Any:
        with _disable_current_modes():
            tensor = torch.load(packed[0])
        _own_types[tensor.untyped_storage()] = packed[1]
        return tensor

    with private_folder() as folder, saved_tensors_hooks(pack, unpack):
        yield


def _tangent(like: Tensor, seed: int, is_chosen: bool) -> Tensor:
    if not is_chosen:
        return like.new_zeros(()).expand(like.shape)
    draws = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(like.shape, dtype=torch.bfloat16, device=like.device, generator=draws).to(like.dtype)


def _leaves_and_arguments(arguments: Sequence[Any], wide: torch.dtype | None) -> tuple[list[Any], list[Any]]:
    """Views of one intermediate stay its views, as a write to one changes the others' gradients.

    The first of them has that base as its leaf, and the others have none.
    """
    views = defaultdict[Tensor, list[int]](list)
    for at, each in enumerate(arguments):
        if getattr(each, "grad_fn", None):
            views[each if each._base is None or each._base.dtype != each.dtype else each._base].append(at)
    shared = {base: places for base, places in views.items() if len(places) > 1 and base.grad_fn}
    copies = _copies([*arguments, *shared], wide)
    leaves, given = copies[: len(arguments)], copies[: len(arguments)]
    for at in itertools.chain(*views.values()):
        given[at] = _Alias.apply(leaves[at])  # type: ignore[no-untyped-call]
    for (base, places), leaf in zip(shared.items(), copies[len(arguments) :], strict=True):
        alias = _Alias.apply(leaf)  # type: ignore[no-untyped-call]
        for at in places:
            layout = copies[at].shape, copies[at].stride(), copies[at].storage_offset()
            given[at] = alias if arguments[at] is base else alias.as_strided(*layout)
            leaves[at] = leaf if at == places[0] else None
    return leaves, given


def _copies(arguments: Sequence[Any], wide: torch.dtype | None) -> list[Any]:
    """Leaves with the same strides, which share memory where the arguments do."""
    sharing, copies = defaultdict[object, dict[int, Tensor]](dict), list(arguments)
    for at, each in enumerate(arguments):
        if torch.is_tensor(each):
            sharing[each.untyped_storage() if each.numel() else at, each.dtype][at] = each.detach()
    for tensors in sharing.values():
        start, end = min(each.storage_offset() for each in tensors.values()), max(map(_end, tensors.values()))
        memory = next(iter(tensors.values())).as_strided((end - start,), (1,), start)
        memory = widen(memory, wide) if wide else memory.clone()
        for at, each in tensors.items():
            view = memory.as_strided(each.shape, each.stride(), each.storage_offset() - start)
            if _is_blank_weight(arguments[at]):
                view.copy_(as_if_trained(each, seed=at))
            copies[at] = view.data.requires_grad_(arguments[at].requires_grad)
    return copies


def _is_blank_weight(tensor: Tensor) -> bool:
    """Zeros hide the gradients behind them, as LoRA's B does, and ones hide a factor that is left out."""
    is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
    if not (is_weight and tensor.numel() and takes_draws(tensor)):
        return False
    return torch.stack(tensor.detach().aminmax()).tolist() in ([0, 0], [1, 1])


def _end(tensor: Tensor) -> int:
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + span * bool(tensor.numel())


class _Alias(torch.autograd.Function):
    """The same memory as no leaf, so that a step may write to it."""

    forward = staticmethod(lambda ctx, leaf: leaf.data)
    backward = staticmethod(lambda ctx, gradient: gradient)


@contextlib.contextmanager
def _isolated(devices: Collection[torch.device]) -> Iterator[None]:
    """Each run starts from the same random state. A graph that raises has not left the contexts that it entered."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([each for each in devices if each.type == "cuda"]))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(attention._sdpa_kernel, attention._cur_sdpa_kernel_backends())
        for kind in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
        stack.callback(torch.clear_autocast_cache)
        depth = torch.autocast_increment_nesting()
        try:
            yield
        finally:
            while torch.autocast_decrement_nesting() >= depth:
                continue


def own_cudnn_plans() -> Interception:
    """Eager's side must leave no plan for the user's tangents to meet. Its gap is not ours, which it thus checks."""

    def run(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if operation is torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default:
            return backward_by_cudnn(*args, gap=2 * GAP, **kwargs)
        return operation(*args, **kwargs)

    return Interception(run)


@contextlib.contextmanager
def widened_but_for_attention(dtype: torch.dtype) -> Iterator[None]:
    """On wide operands PyTorch would choose another attention, which drops other weights and may save all scores."""
    in_own_type = functools.partial(_attention, dtype)
    inside_layers = mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", in_own_type)
    with widened(dtype), _Attentions(in_own_type), inside_layers:
        yield


class _Attentions(TorchFunctionMode):
    def __init__(self, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._run if func is _ATTENTION else func)(*args, **(kwargs or {}))


def _attention(dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    def call(*tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        operands, keywords = tree_map_only(Tensor, lambda _: next(remaining), (args, kwargs))
        return _ATTENTION(*operands, **keywords)

    with torch._C.DisableTorchFunction():
        return _InOwnType.apply(call, dtype, *tensors_in((args, kwargs)))  # type: ignore[no-untyped-call]


class _InOwnType(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Tensor], dtype: torch.dtype, *tensors: Tensor) -> Any:
        own = _own_type(tensors[0])
        with _disable_current_modes(), torch.enable_grad(), _saving_in_memory():
            narrow = (each.detach().to(own if each.is_floating_point() else each.dtype) for each in tensors)
            ctx.leaves = [it.requires_grad_(need) for it, need in zip(narrow, ctx.needs_input_grad[2:], strict=True)]
            ctx.result, ctx.dtype = call(*ctx.leaves), dtype
            return widen(ctx.result.detach(), dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        with _disable_current_modes(), own_cudnn_plans():
            wanted = [each for each in ctx.leaves if each.requires_grad]
            found = iter(widen(torch.autograd.grad(ctx.result, wanted, gradient.to(ctx.result.dtype)), ctx.dtype))
        return None, None, *(next(found) if each.requires_grad else None for each in ctx.leaves)
