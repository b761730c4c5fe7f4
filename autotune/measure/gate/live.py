"""The whole gate of a live program: the audit of its stages, and then the program beside the graph as it was traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from autotune.frontend.problem.loaded import LoadedProblem, seed_everything, tensors_in
from autotune.ir.limits import largest_gated
from autotune.measure.audit import Audit
from autotune.measure.failures import blaming_candidate
from autotune.measure.gate.accuracy import check_accuracy, explain
from autotune.measure.gate.compare import Errors, Reference, checksum, root_mean_square
from autotune.measure.gate.draws import as_if_trained, is_data, redrawn, takes_draws
from autotune.measure.gate.indices import CheckedIndices
from autotune.measure.gate.like_gpu import like_gpu
from autotune.measure.gate.means import Means
from autotune.measure.gate.structure import Structure, cast_copies
from autotune.measure.gate.wide import wide_type, widen, widened
from autotune.measure.results import ACCURACY, Cause, RejectedError
from autotune.measure.timing import synchronize
from autotune.runtime.layouts import copy_with_strides, with_strides
from autotune.runtime.live.program import LiveProgram
from autotune.workers.fork_server import announce

OTHER_SIZES = 2
MOST_SHRINKINGS = 8  # of gradients that overflow, each to a 16th
_RESIZINGS: tuple[Callable[[int], int], ...] = (
    largest_gated,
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
        names = ("WRITTEN", "STATIC", "SAVED", "GRADIENTS", "UNDEFINED")
        self._written, self._static, self._saved, self._gradients, self._undefined = map(
            problem.namespace.__getitem__, names
        )
        self.model, self.inputs = problem.model(), problem.inputs()
        self.checks: list[str] = []
        self.notes: list[str] = []

    def run(self, forwards: Sequence[Forward]) -> Errors:
        """Checks the ways to call the program, and returns its errors. The first miss raises RejectedError."""
        with self._check("the call's own inputs"):
            self._audit_on(self.inputs)
            errors = self._compare(forwards, self.inputs)
        self._avoid_overflow()
        others = [each if at in self._static else self._redrawn(at, each) for at, each in enumerate(self.inputs)]
        with self._check("other inputs", may_be_refused=True), self._without_weights_of_zeros():
            self._compare(forwards, others, like_evaluator=False)
        with self._check("redrawn weights", may_be_refused=True):
            others = [self._redrawn(at, each, may_flip=False) for at, each in enumerate(others)]
            self._audit_on(others, first_only=True)
        del others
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

    def _avoid_overflow(self) -> None:
        """A GradScaler's first steps overflow, and NaN agrees with any bug. The other checks get smaller gradients."""
        inputs = list(self.inputs)
        may_overflow = self._gradients and any(each.dtype == torch.float16 for each in tensors_in(inputs))
        for _ in range(MOST_SHRINKINGS if may_overflow else 0):
            if all(each.isfinite().all() for each in tensors_in(self._call(self.model, inputs))):
                self.inputs = inputs
                return
            for at in (at for at in self._gradients if inputs[at].is_floating_point()):
                inputs[at] = with_strides(inputs[at].nan_to_num(0, 0, 0) / 16, inputs[at].stride())

    def _redrawn(self, at: int, given: Any, *, may_flip: bool = True) -> Any:
        """A backward is linear in its gradients, so any will do. What was saved has to fit together, and stays."""
        if at in self._gradients and given.is_floating_point() and 0 not in given.stride():
            size = root_mean_square(given) or 1.0
            if given.numel() == 1:  # a loss's, which is most often 1
                return torch.full_like(given, size * (-1.7 if may_flip else 0.4))
            return copy_with_strides(given).normal_(0, size)
        if at in self._saved and given.any():
            return given
        return _other_draw(given, may_flip=may_flip, is_weight=at in self._static)

    @contextlib.contextmanager
    def _without_weights_of_zeros(self) -> Iterator[None]:
        """They hide their branch, as LoRA's B does. They change in place, since a replay knows their addresses."""
        weights = {at: self.inputs[at] for at in self._static if at not in self._written}
        zeros = {at: it for at, it in weights.items() if takes_draws(it) and not it.any()}
        for at, weight in zeros.items():
            weight.copy_(as_if_trained(weight, seed=at))
        try:
            yield
        finally:
            with contextlib.suppress(torch.AcceleratorError):  # after a crash, which is being raised
                for weight in zeros.values():
                    weight.zero_()

    def _audit_on(self, inputs: Sequence[Any], *, first_only: bool = False) -> None:
        if first_only:  # a look-up that the model itself cannot do must not reach a kernel
            with CheckedIndices():
                self._call(self.model, inputs)
        with self._restoring(inputs):
            self._audit.run(self.model, inputs, first_only=first_only, like_evaluator=not first_only)
        self._audit.require_passed()

    def _compare(self, forwards: Sequence[Forward], inputs: Sequence[Any], *, like_evaluator: bool = True) -> Errors:
        sources, before, means = tensors_in(inputs), checksum(inputs), Means()
        with CheckedIndices(), means.watched(), like_gpu(self._problem.device, sources):
            eager = self._call(self.model, inputs)
        worst, wanted = Errors(), Structure(eager)
        for forward in forwards:
            announce("checking")
            with blaming_candidate(), like_gpu(self._problem.device, sources):
                results = self._call(forward, inputs)
                synchronize(self._problem.device)
            Structure(results).require_like(wanted)
            ours = Structure(results := means.settle(results, eager, eager))
            accurately = functools.partial(self._accurately, results, eager, inputs, like_evaluator=like_evaluator)
            if self._audit.gate == ACCURACY:
                errors = accurately()
            else:
                reference = Reference(
                    wanted.tensors, lambda: self._call_on_copies(*cast_copies(inputs, torch.float64)).tensors, sources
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

    def _accurately(
        self, ours: Sequence[Any], eager: Sequence[Any], inputs: Sequence[Any], *, like_evaluator: bool
    ) -> Errors:
        """Each result that needs its wide version is compared as soon as that has been made."""
        sources, found = tensors_in(inputs), {}

        def check(at: int, wide: list[torch.Tensor] | None = None) -> None:
            got, wanted = Structure(ours[at]).tensors, Structure(eager[at]).tensors
            name = f"output {at}" if len(eager) > 1 else "the output"
            found[at] = check_accuracy(got, wanted, lambda: wide, sources, like_evaluator=like_evaluator, name=name)

        for at in range(len(eager)):
            with contextlib.suppress(RejectedError):
                check(at)
        if len(found) < len(eager):
            for at, wide in self._wide_results(inputs, wide_type([*sources, *tensors_in(eager)])):
                if at not in found:
                    check(at, Structure(wide).tensors)
        for at in range(len(eager)):
            if at not in found:  # with no wide result, its miss stands
                check(at)
        return max(found.values(), key=lambda errors: (errors.evaluator, errors.largest), default=Errors())

    def _wide_results(self, inputs: Sequence[Any], dtype: torch.dtype) -> Iterator[tuple[int, Any]]:
        """It ends early where the wide run does not fit, or the graph refuses it."""
        results = self._problem.namespace["results_as_made"](functools.partial(widen, dtype=dtype), *inputs)
        seed_everything(0)
        while True:
            try:
                with widened(dtype):
                    result = next(results)
            except Exception:
                return
            yield result

    def _call(self, forward: Forward, inputs: Sequence[Any]) -> list[Any]:
        """The results of a call, and what it leaves in its inputs. Those are then put back, at the same addresses."""
        restored = {inputs[at].untyped_storage() for at in self._written}
        with self._restoring(inputs):
            seed_everything(0)
            results = self._defined([*forward(*inputs), *(inputs[at] for at in self._written)])
            is_restored = (torch.is_tensor(each) and each.untyped_storage() in restored for each in results)
            return [
                copy_with_strides(each) if copied else each for each, copied in zip(results, is_restored, strict=True)
            ]

    def _call_on_copies(self, *inputs: Any) -> Structure:
        seed_everything(0)
        return Structure(self._defined([*self.model(*inputs), *(inputs[at] for at in self._written)]))

    def _defined(self, results: Sequence[Any]) -> list[Any]:
        return [None if at in self._undefined else each for at, each in enumerate(results)]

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


def _other_draw(given: Any, *, may_flip: bool, is_weight: bool) -> Any:
    """Other values of the same kind. Masks and indices keep theirs, in other places.

    Zeros may be a warm-up's, and a norm's weight starts as ones.
    """
    if not torch.is_tensor(given) or not given.dim() or 0 in given.stride():
        return given
    other = copy_with_strides(given)
    is_blank = not given.any() or (is_weight and bool((given == 1).all()))
    if is_data(given) or (given.is_floating_point() and is_blank):
        return other.copy_(redrawn(given, may_flip))
    return other.copy_(given.roll(1)) if may_flip and not given.is_floating_point() else other
