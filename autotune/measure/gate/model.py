"""The whole gate: a submission beside the problem's own model, through one check after another."""

import contextlib
import copy
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from autotune.errors import InputError
from autotune.frontend.problem.loaded import LoadedProblem, seed_everything, shapes_of, tensors_in, with_batch
from autotune.frontend.problem.ranges import Sizes, described, gated_sizes, timed_sizes
from autotune.frontend.problem.source import blaming
from autotune.measure.arithmetic import Arithmetic, as_declared
from autotune.measure.audit import Audit
from autotune.measure.failures import RaisedError, blaming_candidate, is_out_of_memory
from autotune.measure.gate.accuracy import explain
from autotune.measure.gate.compare import (
    FLOAT_TOLERANCE,
    RELATIVE,
    Errors,
    Reference,
    any_is_half,
    identical,
    measure_errors,
)
from autotune.measure.gate.draws import halved, is_data, redrawn, signed
from autotune.measure.gate.evaluator import CANNOT, cast_inputs, random_state
from autotune.measure.gate.guard_bands import run_guarded
from autotune.measure.gate.indices import CheckedIndices
from autotune.measure.gate.like_gpu import like_gpu
from autotune.measure.gate.state import SharedState, Snapshot, cast_for_now, cast_wholly
from autotune.measure.gate.structure import Copies, Structure, cast_copies
from autotune.measure.gate.ties import settle_ties
from autotune.measure.gate.wide_call import LEFT_IN_INPUT, WideCall
from autotune.measure.results import ACCURACY, EVALUATOR, Cause, RejectedError
from autotune.workers.fork_server import announce

SEEDS, SEEDS_WHERE_SHAPES_VARY = 5, 24
COMFORTABLE = 0.8  # of the evaluator's tolerance
OTHER_BATCHES = (1, 3)
OWN_INPUTS = "the problem's own inputs"
AUDIT = "every occurrence of each stage"


class _Call(NamedTuple):
    """What a call returns, and what it leaves in its arguments."""

    returned: Structure
    written: dict[str, torch.Tensor]  # the inputs that the model itself changes, by name
    containers: Structure

    @property
    def left_in_inputs(self) -> list[torch.Tensor]:
        return [*self.written.values(), *self.containers.tensors]


class Gate:
    """All checks of one submission. `arithmetic` says how it rounds each layer, and `audit` has its kernels."""

    def __init__(
        self,
        problem: LoadedProblem,
        submission: torch.nn.Module,
        arithmetic: Arithmetic,
        seed: int,
        gate: str = EVALUATOR,
        audit: Audit | None = None,
    ) -> None:
        self._by_accuracy, self._audit = gate == ACCURACY, audit if gate == ACCURACY else None
        self.problem, self.submission, self.arithmetic, self.seed = problem, submission, arithmetic, seed
        self.model = problem.model(seed)
        self.checks: list[str] = []
        self.notes: list[str] = []
        self._state = SharedState(self.model, submission)
        self._buffers = {name for name, _ in self.model.named_buffers()}
        self._is_random, self._is_guarded = False, True

    def run(self, *, has_groups: bool = False) -> Errors:
        """Runs all checks, and returns the errors on the problem's own inputs. The first miss raises RejectedError."""
        initial = self._state.snapshot(with_parameters=True)
        if self._audit:
            self._run_audit(self.problem.inputs(self.seed), is_derived=False)
            self.checks.append(AUDIT)
        errors = self._own_inputs()
        self._across_ranges(gated_sizes(self.problem), both_modes=True)
        inputs = self.problem.inputs(self.seed)
        for scale in (3.0, 0.01):
            with self._check(f"signed inputs times {scale:g}"):
                self._compare_and_audit(signed(inputs, scale))
        self._other_mode("", inputs)
        self._redrawn_state(inputs)
        self._state.restore(initial)
        self._other_batches(inputs)
        if not self.model.training and any("running_" in name for name in self._buffers):
            with self._in_other_mode():  # only training shows how the running statistics are kept
                self._other_batches(inputs)
            self._state.restore(initial)
        with self._check("repeated runs"):
            for _ in range(2):
                self._compare(inputs, like_evaluator=True)
        if has_groups:
            self._native_calls(inputs)
            self._state.restore(initial)
        precision = self.problem.dtype or torch.float32
        if any(torch.is_tensor(value) and value.dtype != precision for value in inputs):
            del inputs  # which may be gigabytes
            self._as_evaluator_casts(precision)
            self._state.restore(initial)
            inputs = self.problem.inputs(self.seed)
        if self._is_random:
            self._note_unseeded_calls(inputs)
        with self._check("signed inputs times 100, for overflow"):
            self._overflow(signed(inputs, 100.0))
        self._state.restore(initial)
        return errors

    def run_first_check(self) -> Errors:
        """Runs only what every trial gets: one draw of the problem's own inputs."""
        errors = self._compare(self.problem.inputs(self.seed), like_evaluator=True)
        self._across_ranges(timed_sizes(self.problem)[1:], both_modes=False)
        return errors

    def _own_inputs(self) -> Errors:
        worst, shapes = Errors(), set[object]()
        for draw in range(SEEDS_WHERE_SHAPES_VARY):
            if draw == SEEDS and len(shapes) == 1:
                break
            inputs = self.problem.inputs(self.seed + draw)
            shapes.add(tuple(shapes_of(inputs)))
            with self._check(OWN_INPUTS, f" of shape {', '.join(map(str, shapes_of(inputs)))}"):
                worst = max(worst, self._compare(inputs, like_evaluator=True), key=lambda errors: errors.evaluator)
        if worst.evaluator > COMFORTABLE:
            bound = "the accuracy gate's bound" if self._by_accuracy else "the evaluator's tolerance"
            self.notes.append(f"The error is {worst.evaluator:.2f} of {bound}: another seed may fail.")
        return worst

    def _across_ranges(self, points: Sequence[Sizes], *, both_modes: bool) -> None:
        for sizes in points:
            inputs, case = self.problem.at(sizes).inputs(self.seed), f" at {described([sizes])}"
            with self._check(OWN_INPUTS, case):
                self._compare(inputs, like_evaluator=True, at_tuned_shape=False)
            if both_modes:
                with self._check("signed inputs in the other mode", case), self._in_other_mode():
                    self._compare(signed(inputs, 3.0))
        if points:
            timed = described(timed_sizes(self.problem))
            self.notes.append(f"Gated at {described(points)}. Each time is the geometric mean over {timed}.")

    def _other_mode(self, suffix: str, inputs: Sequence[Any]) -> None:
        with self._check(f"{'eval' if self.model.training else 'train'}() mode{suffix}"), self._in_other_mode():
            self._compare(inputs)

    @contextlib.contextmanager
    def _in_other_mode(self) -> Iterator[None]:
        modules = [module for model in (self.model, self.submission) for module in model.modules()]
        modes, other = [module.training for module in modules], not self.model.training
        try:
            self.model.train(other)
            self.submission.train(other)
            yield
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode

    def _redrawn_state(self, inputs: Sequence[Any]) -> None:
        if not self._state.is_paired:
            self.notes.append(
                "Its state_dict differs from the model's, so parameters were not redrawn nor buffers compared."
            )
        if not any(self._state.pairs()):
            return
        for may_flip in (False, True):
            seed_everything(self.seed + may_flip)
            for name, theirs, ours in self._state.pairs():
                is_mask = name in self._buffers and "running_" not in name and not is_data(theirs)
                if theirs.is_floating_point() and not is_mask:
                    ours.copy_(theirs.copy_(redrawn(theirs, may_flip and "var" not in name.rpartition(".")[2])))
            with self._check("redrawn parameters"):
                self._compare_and_audit(inputs)
            self._other_mode(" with redrawn parameters", inputs)

    def _other_batches(self, inputs: Sequence[Any], batches: Sequence[int] = OTHER_BATCHES) -> None:
        for batch in batches:
            resized = with_batch(inputs, batch)
            if shapes_of(resized) == shapes_of(inputs):
                continue
            before = self._state.snapshot()
            # From zero, a running statistic shows this batch's alone: there a bias of 1/n is visible.
            for name, *pair in self._state.pairs():
                for tensor in pair if "running_" in name and self.model.training else ():
                    tensor.zero_()
            try:
                with self._check("other batch sizes", f": {batch}"):
                    self._compare(resized, buffer_bound=FLOAT_TOLERANCE)
            except RaisedError as refusal:
                note = f"It refuses a batch of {batch}: {refusal.detail.partition('it raises ')[2]}"
                self.notes += [note] * (note not in self.notes)
            self._state.restore(before)  # state may have taken this batch's size

    def _native_calls(self, inputs: Sequence[Any]) -> None:
        """Under guard bands a group goes stage by stage, so that each tensor has its own."""
        self._is_guarded = False
        with self._check("groups launched natively"):
            self._compare(inputs, like_evaluator=True)
        self._other_mode(" with groups launched natively", inputs)
        self._other_batches(inputs, OTHER_BATCHES[-1:])
        self._is_guarded = True

    def _as_evaluator_casts(self, precision: torch.dtype) -> None:
        inputs, notes = cast_inputs(self.problem.inputs(self.seed), precision)
        refusal = f"{CANNOT} run this problem: it casts every input to {precision}, which the model itself refuses"
        check = self._check(f"every input cast to {precision}, as by KernelBench's evaluator", refusal=refusal)
        with cast_for_now(self.model, precision), cast_for_now(self.submission, precision), check:
            self._compare(inputs, like_evaluator=True)
            self.notes += notes

    def _note_unseeded_calls(self, inputs: Sequence[Any]) -> None:
        """Notes where two calls differ: the evaluator does not seed again between model and submission."""
        before = Snapshot(self.model)
        first = self._run_model(inputs).returned.tensors
        before.restore()
        second = self._run_model(inputs, reseed=False).returned.tensors
        before.restore()
        half = any_is_half(self._sources(inputs))
        if shapes_of(first) != shapes_of(second) or any(
            measure_errors(*pair, 1.0, half=half).evaluator > 1 for pair in zip(first, second, strict=True)
        ):
            self.notes.append(
                f"{CANNOT} accept any submission for this problem: the model is random, so that two calls differ by "
                "more than the tolerance, and the evaluator does not seed again between the model and the submission."
            )

    def _compare_and_audit(self, inputs: Sequence[Any]) -> None:
        """The audit comes second, once the model has taken these inputs, but has the first word: it names a stage."""
        try:
            self._compare(inputs)
        except RejectedError as miss:
            if miss.cause == Cause.WRONG:
                self._run_audit(inputs, is_derived=True)
            raise
        self._run_audit(inputs, is_derived=True)

    def _run_audit(self, inputs: Sequence[Any], *, is_derived: bool) -> None:
        if not self._audit:
            return
        before = Snapshot(self.model)
        seed_everything(self.seed)
        with blaming(self.problem.path), contextlib.suppress(RejectedError):
            self._audit.run(self.model, Copies(inputs).arguments, first_only=is_derived, like_evaluator=not is_derived)
        self._audit.require_passed()
        before.restore()

    def _compare(
        self,
        inputs: Sequence[Any],
        *,
        like_evaluator: bool = False,
        at_tuned_shape: bool = True,
        buffer_bound: float = RELATIVE,
    ) -> Errors:
        before = Snapshot(self.model)
        with contextlib.nullcontext() if like_evaluator else CheckedIndices():
            theirs = self._run_model(inputs)
        self._state.note_changes(before)
        ours, sources = self._run_submission(inputs, theirs.written.keys(), before), self._sources(inputs)
        wide = WideCall(functools.partial(self._spare, before), inputs, theirs.written.keys(), sources, self.seed)
        rerun, half = functools.partial(self._run_spare, inputs, before), any_is_half(sources)

        def by_tolerance(wanted: Structure) -> Errors:
            ours.returned.require_like(wanted)
            reference = Reference(wanted.tensors, lambda: self._run_spare(inputs, before, torch.float64), sources)
            outputs = ours.returned.tensors
            if not like_evaluator:
                outputs = [settle_ties(*pair, rerun) for pair in zip(outputs, wanted.tensors, strict=True)]
            errors = reference.check(outputs, like_evaluator=like_evaluator)
            self._state.check(buffer_bound, half=half)
            return errors

        def by_accuracy(wanted: Structure) -> Errors:
            ours.returned.require_like(wanted)
            pairs = zip(ours.returned.tensors, wanted.tensors, strict=True)
            outputs = [settle_ties(*pair, rerun, wide.rerun) for pair in pairs]
            errors = wide.check_outputs(outputs, wanted.tensors, like_evaluator=like_evaluator)
            self._state.check(buffer_bound, half=half, otherwise=wide.accepts_state)
            return errors

        ours.containers.require_like(theirs.containers, "afterwards ")
        for at, (got, wanted) in enumerate(zip(ours.left_in_inputs, theirs.left_in_inputs, strict=True)):
            if self._by_accuracy:
                wide.check_input(at, got, wanted)
            else:
                Reference([wanted], list, sources, LEFT_IN_INPUT).check([got], like_evaluator=False)
        check, errors = by_accuracy if self._by_accuracy else by_tolerance, None
        try:
            errors = check(theirs.returned)
        except RejectedError as miss:
            # cuDNN's arithmetic changes with the shape and the host has no TF32, while the submission's stays.
            if self.arithmetic and not (like_evaluator and at_tuned_shape and self.problem.device.type == "cuda"):
                before.restore()
                with contextlib.suppress(RejectedError):
                    with as_declared(self.arithmetic):
                        declared = self._run_model(inputs)
                    errors = check(declared.returned)
            if errors is None:
                if not self._by_accuracy:
                    explain(miss, lambda: by_accuracy(theirs.returned))
                raise
        if self._by_accuracy:
            self._state.align()
        return errors

    def _overflow(self, inputs: Sequence[Any]) -> None:
        before = Snapshot(self.model)
        with CheckedIndices():
            theirs = self._run_model(inputs)
        ours = self._run_submission(inputs, theirs.written.keys(), before)
        Reference(theirs.returned.tensors, list).check_no_overflow(ours.returned.tensors)

    def _run_model(self, inputs: Sequence[Any], *, reseed: bool = True) -> _Call:
        copies, device = Copies(inputs), self.problem.device
        if reseed:
            seed_everything(self.seed)
        undrawn = random_state(device)
        with blaming(self.problem.path), like_gpu(device, self._sources(inputs)):
            returned = self.model(*copies.arguments)
        self._is_random |= random_state(device) != undrawn
        return _Call(Structure(returned), copies.written(), copies.containers())

    def _run_submission(self, inputs: Sequence[Any], written: Collection[str], model_before: Snapshot) -> _Call:
        announce("checking")
        seed_everything(self.seed)
        try:
            with blaming_candidate(), like_gpu(self.problem.device, self._sources(inputs)):
                if self._is_guarded:
                    returned, copies = run_guarded(self.submission, inputs, self.problem.device, may_write=written)
                else:
                    returned, copies = self._run_twice(inputs)
        except RaisedError:
            model_before.restore()  # or it would be one call ahead
            raise
        return _Call(Structure(returned), {name: copies.tensors[name] for name in written}, copies.containers())

    def _run_twice(self, inputs: Sequence[Any]) -> tuple[Any, Copies]:
        """The second of two calls. The first, which a group needs, has other values and leaves no state."""
        before = Snapshot(self.submission)
        self.submission(*Copies(halved(inputs)).arguments)
        before.restore()
        seed_everything(self.seed)
        return self.submission(*(copies := Copies(inputs)).arguments), copies

    def _run_spare(
        self, inputs: Sequence[Any], before: Snapshot, dtype: torch.dtype | None = None
    ) -> list[torch.Tensor]:
        """The outputs of a copy of the model as it was before the call, in `dtype` if that is given."""
        spare = self._spare(before)
        if dtype:
            cast_wholly(spare, dtype)
        seed_everything(self.seed)
        with like_gpu(self.problem.device, self._sources(inputs)):
            return Structure(spare(*cast_copies(inputs, dtype))).tensors

    def _spare(self, before: Snapshot) -> torch.nn.Module:
        before.rewind_copy(spare := copy.deepcopy(self.model))
        return spare

    def _sources(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return tensors_in((inputs, self.model.state_dict()))

    @contextlib.contextmanager
    def _check(self, name: str, case: str = "", *, refusal: str = "") -> Iterator[None]:
        """Names a check in `checks` and in a miss. Where the model itself raises, `refusal` opens a note instead."""
        before = Snapshot(self.model)
        try:
            yield
        except InputError as error:
            if name == OWN_INPUTS or is_out_of_memory(error.__cause__):
                raise
            refusal = refusal or f"Not checked with {name}, which the model itself refuses"
            self.notes.append(f"{refusal}: {error}")
            before.restore()
            return
        except RejectedError as miss:
            miss.detail = f"With {name}{case}, {miss.detail}" if miss.cause != Cause.COMPILE else miss.detail
            raise
        if name not in self.checks:
            self.checks.append(name)


def has_constant_output(problem: LoadedProblem, model: torch.nn.Module, seed: int) -> bool:
    """Whether other draws of the inputs change nothing, so that a submission could pass without reading them."""

    def outputs(draw: int) -> list[torch.Tensor]:
        inputs = problem.inputs(seed + 1 + draw)  # on the CPU, the model's own seed would draw its weights again
        seed_everything(seed)
        return Structure(model(*inputs)).tensors

    first = [output.clone() for output in outputs(0)]
    if not all(_are_alike(first, outputs(draw)) for draw in range(1, SEEDS)):
        return False
    one, other = (tensors_in(problem.inputs(seed + draw)) for draw in range(2))
    return not all(map(identical, one, other))  # inputs that never change show nothing


def _are_alike(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """Whether the outputs are equal or, where shapes vary, filled with one and the same value."""

    def alike(one: torch.Tensor, other: torch.Tensor) -> bool:
        if one.shape == other.shape or not one.numel():
            return identical(one, other)
        return all(bool((tensor == one.flatten()[0]).all()) for tensor in (one, other))

    return len(first) == len(second) and all(map(alike, first, second))
