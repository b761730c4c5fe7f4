"""The whole gate of a live program: the audit of its stages, and then the program beside the graph as it was traced."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from autotune.frontend.problem.loaded import LoadedProblem, seed_everything, tensors_in
from autotune.measure.audit import Audit
from autotune.measure.failures import blaming_candidate
from autotune.measure.gate.accuracy import check_accuracy, explain, once
from autotune.measure.gate.compare import Errors, Reference, checksum
from autotune.measure.gate.draws import is_data, redrawn
from autotune.measure.gate.indices import CheckedIndices
from autotune.measure.gate.like_gpu import like_gpu
from autotune.measure.gate.structure import Structure, cast_copies
from autotune.measure.gate.wide import run_wide, wide_type
from autotune.measure.results import ACCURACY, Cause, RejectedError
from autotune.measure.timing import synchronize
from autotune.runtime.layouts import copy_with_strides
from autotune.runtime.live.program import LiveProgram, with_strides
from autotune.workers.fork_server import announce

OTHER_SIZES = 2
_RESIZINGS: tuple[Callable[[int], int], ...] = (
    lambda size: 2 * size + 1,
    lambda size: size // 2 + 1,
    lambda size: size + 1,
    lambda size: 2 * size,
    lambda size: size + 8,
)

Forward = Callable[..., Sequence[Any]]


class LiveGate:
    """All checks of one program. `problem` is the one of codegen/live_problem.py."""

    def __init__(self, problem: LoadedProblem, program: LiveProgram, audit: Audit) -> None:
        self._problem, self._program, self._audit = problem, program, audit
        self._written, self._static = problem.namespace["WRITTEN"], problem.namespace["STATIC"]
        self.model, self.inputs = problem.model(), problem.inputs()
        self.checks: list[str] = []
        self.notes: list[str] = []

    def run(self, forwards: Sequence[Forward]) -> Errors:
        """Checks the ways to call the program, and returns its errors. The first miss raises RejectedError."""
        with self._check("the call's own inputs"):
            self._audit_on(self.inputs)
            errors = self._compare(forwards, self.inputs)
        others = [each if at in self._static else _other_draw(each) for at, each in enumerate(self.inputs)]
        with self._check("other inputs", may_be_refused=True):
            self._compare(forwards, others, like_evaluator=False)
        with self._check("redrawn weights", may_be_refused=True):
            self._audit_on([_other_draw(each, may_flip=False) for each in others], first_only=True)
        for sizes in self._other_sizes():
            with self._check(" ".join(f"{name}={size}" for name, size in sizes.items()), may_be_refused=True):
                self._audit_on(inputs := self._inputs_at(sizes), first_only=True)
                self._compare(forwards[:1], inputs, like_evaluator=False)
        return errors

    def repeatable(self, forward: Forward) -> Callable[[], object]:
        """A call that may be timed. It resets the counters that it moves on, or a cache would run out."""
        counters = [each for at in self._written if not (each := self.inputs[at]).is_floating_point()]
        initial = list(map(torch.clone, counters))

        def call() -> object:
            results = forward(*self.inputs)
            if counters:
                torch._foreach_copy_(counters, initial)
            return results

        return call

    def _audit_on(self, inputs: Sequence[Any], *, first_only: bool = False) -> None:
        if first_only:  # a look-up that the model itself cannot do must not reach a kernel
            with CheckedIndices():
                self._call(self.model, inputs)
        with self._restoring(inputs):
            self._audit.run(self.model, inputs, first_only=first_only, like_evaluator=not first_only)
        self._audit.require_passed()

    def _compare(self, forwards: Sequence[Forward], inputs: Sequence[Any], *, like_evaluator: bool = True) -> Errors:
        sources, before = tensors_in(inputs), checksum(inputs)
        with CheckedIndices(), like_gpu(self._problem.device, sources):
            eager = self._call(self.model, inputs)
        wide = once(lambda: run_wide(self._call_on_copies, inputs, wide_type([*sources, *eager.tensors])).tensors)
        worst = Errors()
        for forward in forwards:
            announce("checking")
            with blaming_candidate(), like_gpu(self._problem.device, sources):
                ours = self._call(forward, inputs)
                synchronize(self._problem.device)
            ours.require_like(eager)

            def accurately(got: Sequence[torch.Tensor] = ours.tensors) -> Errors:
                return check_accuracy(got, eager.tensors, wide, sources, like_evaluator=like_evaluator)

            if self._audit.gate == ACCURACY:
                errors = accurately()
            else:
                reference = Reference(
                    eager.tensors, lambda: self._call_on_copies(*cast_copies(inputs, torch.float64)).tensors, sources
                )
                try:
                    errors = reference.check(ours.tensors, like_evaluator=like_evaluator)
                except RejectedError as miss:
                    explain(miss, accurately)
                    raise
            worst = max(worst, errors, key=lambda found: found.evaluator)
        if checksum(inputs) != before:
            raise RejectedError(Cause.STRAY_WRITE, "it changes an input or a weight")
        return worst

    def _call(self, forward: Forward, inputs: Sequence[Any]) -> Structure:
        """The results of a call, and what it leaves in its inputs. Those are then put back, at the same addresses."""
        with self._restoring(inputs):
            seed_everything(0)
            results = forward(*inputs)
            return Structure([*map(_copied, results), *(inputs[at].clone() for at in self._written)])

    def _call_on_copies(self, *inputs: Any) -> Structure:
        seed_everything(0)
        return Structure([*self.model(*inputs), *(inputs[at] for at in self._written)])

    @contextlib.contextmanager
    def _restoring(self, inputs: Sequence[Any]) -> Iterator[None]:
        before = {at: inputs[at].clone() for at in self._written}
        try:
            yield
        finally:
            with contextlib.suppress(torch.AcceleratorError):  # after a crash, which is being raised
                for at, values in before.items():
                    inputs[at].copy_(values)

    def _other_sizes(self) -> Sequence[Mapping[str, int]]:
        """Values of the run-time sizes that the program takes. Those that no tensor shows are positions, and stay."""
        own, shown = self._problem.namespace["SIZES"], self._problem.namespace["SHOWN"]
        points = ({**own, **{name: resized(own[name]) for name in shown}} for resized in _RESIZINGS)
        distinct = {str(sizes): sizes for sizes in points if sizes != own}.values()
        return [sizes for sizes in distinct if not self._program.unmet(*self._inputs_at(sizes, "meta"))][:OTHER_SIZES]

    def _inputs_at(self, sizes: Mapping[str, int], device: str | None = None) -> list[Any]:
        def resized(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
            if tensor.shape == shape and tensor.stride() == strides:
                return tensor
            tensor = tensor.to(device)
            for dim, size in enumerate(shape):
                tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
            return with_strides(tensor, strides)

        layouts = zip(self.inputs, self._problem.namespace["layouts_at"](**sizes), strict=True)
        return [resized(given, *layout) if torch.is_tensor(given) else layout for given, layout in layouts]

    @contextlib.contextmanager
    def _check(self, name: str, *, may_be_refused: bool = False) -> Iterator[None]:
        """Names a check in `checks` and in a miss. The graph itself may refuse inputs that the gate has made up."""
        try:
            yield
        except RejectedError as miss:
            if not (may_be_refused and miss.cause == Cause.MEMORY):
                miss.detail = f"With {name}, {miss.detail}"
                raise
            self._audit.failures.clear()
            self.notes.append(f"Not checked with {name}, for lack of memory.")
        except (RuntimeError, IndexError) as refusal:
            if not may_be_refused or isinstance(refusal, torch.AcceleratorError):
                raise
            self.notes.append(f"Not checked with {name}, which the model refuses: {str(refusal).splitlines()[0]}")
        else:
            self.checks.append(name)


def _copied(result: Any) -> Any:
    """A result may be a view of an input that is about to be put back."""
    return copy_with_strides(result) if torch.is_tensor(result) else result


def _other_draw(given: Any, *, may_flip: bool = True) -> Any:
    """Other values of the same kind. Masks and indices keep theirs, in other places. Zeros may be a warm-up's."""
    if not torch.is_tensor(given) or not given.dim() or 0 in given.stride():
        return given
    other = copy_with_strides(given)
    if is_data(given) or (given.is_floating_point() and not given.any()):
        return other.copy_(redrawn(given, may_flip))
    return other.copy_(given.roll(1)) if may_flip and not given.is_floating_point() else other
