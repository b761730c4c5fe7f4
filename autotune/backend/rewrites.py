"""A training step is only run in its rewritten form once that has agreed with autograd, at its first call."""

import contextlib
import functools
import gc
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.checkpoint import checkpoint

from autotune.backend import ready
from autotune.backend.keys import step_key
from autotune.backend.segment import import_tuning
from autotune.backend.settings import Settings
from autotune.frontend.live.segments import Boxed, edited_copy
from autotune.ir.graph import leaves_of

_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan", "associative_scan", "invoke_subgraph")


def can_be_checked(module: fx.GraphModule) -> bool:
    """No copy stands in for a graph's own state, and a subclass such as DTensor communicates when it is compared."""
    nodes = (node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes)
    if any(map(_refuses_the_check, nodes)):
        return False
    values = leaves_of([node.meta.get("example_value") for node in module.graph.nodes])
    has_stand_ins = not any(map(_is_custom_with_sizes_from_data, module.graph.nodes))
    return has_stand_ins and not module.state_dict() and not any(map(is_traceable_wrapper_subclass, values))


def _refuses_the_check(node: fx.Node) -> bool:
    """`torch.func.grad` and its like run under no hooks for saved tensors, and control flow under no dispatch mode."""
    if isinstance(node.target, HigherOrderOperator):
        return node.target.name() in _CONTROL_FLOW
    return node.target is torch._C._autograd._saved_tensors_hooks_disable


def _is_custom_with_sizes_from_data(node: fx.Node) -> bool:
    is_custom = isinstance(node.target, OpOverload | OpOverloadPacket) and not str(node.target).startswith("aten.")
    return is_custom and bool(node.meta.get("unbacked_bindings"))


class Rewrites:
    """It is made from Dynamo's graph before anything has changed that."""

    def __init__(
        self, module: fx.GraphModule, model: str, settings: Settings, bundled: Mapping[str, str] | None
    ) -> None:
        """`bundled` are a bundle's verdicts. A step that it lacks is checked in each process, and nothing is kept."""
        self._traced = edited_copy(module, _use_eager_checkpoint)
        self._model, self._settings, self._bundled = model, settings, bundled
        self._halves: list[fx.GraphModule] = []
        self._around: Callable[[], Any] | None = None  # during the check
        self._call: Callable[..., Any] | None = None  # after it
        self._lock = threading.Lock()

    def note(self, *halves: fx.GraphModule) -> None:
        self._halves += [each for each in halves if each not in self._halves]

    def half(self, tuned: Boxed, in_pytorch: Callable[[], Boxed]) -> Boxed:
        """The check must not start a search, whose operands it would have made up."""

        def call(arguments: list[Any]) -> Any:
            if self._around is None:
                return tuned(arguments)
            plain = in_pytorch()
            with self._around():
                return plain(arguments)

        return call

    def checked(self, rewritten: Callable[..., Any]) -> Callable[..., Any]:
        graphs = [each for each in (*self._traced.modules(), *self._halves) if isinstance(each, fx.GraphModule)]
        key = ready.key_of_step(graphs, self._settings) if self._bundled is None else ready.Key(step_key(graphs), "")

        @functools.wraps(rewritten)
        def call(*arguments: Any) -> Any:
            if self._call:
                return self._call(*arguments)
            if any(isinstance(each, FakeTensor) for each in arguments):  # as DistributedDataParallel's compiler does
                return rewritten(*arguments)
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return self._traced(*arguments)
            with self._lock:
                if not self._call:
                    return self._first_call(rewritten, arguments, key)
            return call(*arguments)

        return call

    def _first_call(self, rewritten: Callable[..., Any], arguments: Sequence[Any], key: ready.Key) -> Any:
        study, obstacle = self._settings.study, None
        miss = ready.find_verdict(key, study) if self._bundled is None else self._bundled.get(key.graph)
        if miss is None:
            try:
                miss = self._check(rewritten, arguments)
            except Exception as error:
                obstacle = repr(error)
            else:
                if self._bundled is None:
                    devices = {each.device for each in arguments if torch.is_tensor(each)}
                    import_tuning().keep_verdict(self._model, key, miss, study, devices)
            gc.collect()
            torch.cuda.empty_cache()
        if miss:
            self._warn(f"runs in PyTorch, without the rewrites, which differ from autograd. With them, {miss}.")
        call = self._traced if miss or obstacle else rewritten
        results = call(*arguments)  # which raises by itself if the arguments were the obstacle
        if obstacle:
            self._warn(f"runs in PyTorch, as its rewrites could not be compared with autograd, because of {obstacle}.")
        self._call = call
        return results

    def _check(self, rewritten: Callable[..., Any], arguments: Sequence[Any]) -> str:
        """How the rewritten step differs, or nothing."""
        from autotune.measure.gate.rewrites import check_rewrites  # a process that finds the verdict needs no gate
        from autotune.measure.gate.step import Step
        from autotune.measure.results import RejectedError

        values = leaves_of([node.meta.get("val") for half in self._halves for node in half.graph.nodes])
        fakes = list({(each.dtype, each.device): each for each in values if torch.is_tensor(each)}.values())
        names = [_label(node) for node in self._traced.graph.find_nodes(op="placeholder")]
        names = [name + f" ({at})" * (names.count(name) > 1) for at, name in enumerate(names)]
        step = Step(arguments, names, {each.device for each in fakes})
        try:
            check_rewrites(self._traced, rewritten, self._in_pytorch, step, fakes)
        except RejectedError as miss:
            return miss.detail
        return ""

    @contextlib.contextmanager
    def _in_pytorch(self, around: Callable[[], Any]) -> Iterator[None]:
        self._around = around
        try:
            yield
        finally:
            self._around = None

    def _warn(self, text: str) -> None:
        warnings.warn(f"autotune: a training step of {self._model} {text}", stacklevel=1)


def _label(placeholder: fx.Node) -> str:
    name = re.sub(r"^[lg]_(self_|kwargs_|fn_)?|_$", "", placeholder.name)
    return re.sub(r"(^|_)(modules|parameters|buffers)_", ".", name).lstrip(".")


def _use_eager_checkpoint(node: fx.Node) -> None:
    if node.target is tag_activation_checkpoint:
        node.target, node.kwargs = _checkpoint, {}


def _checkpoint(part: fx.GraphModule, *arguments: Any) -> Any:
    """Dynamo's operator is meant for tracing. When it is run, its backward may draw another mask for a dropout."""
    return checkpoint(part, *arguments, use_reentrant=False)
