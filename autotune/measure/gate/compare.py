"""Comparing outputs with the reference, on the device and in chunks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.results import Cause, RejectedError

CHUNK = 1 << 24
RELATIVE = 1e-3
HALF_TOLERANCE, FLOAT_TOLERANCE = 1e-2, 1e-4  # the evaluator's, as both atol and rtol
HALVES = (torch.float16, torch.bfloat16)
FLOAT16_STEP = 2.0**-24  # between its smallest numbers, where one rounding is no longer small beside the value
OVERFLOW_FRINGE = 0.01


@dataclass(frozen=True)
class Errors:
    evaluator: float = 0.0  # in units of its tolerance
    relative: float = 0.0  # in units of the relative bound
    largest: float = 0.0
    mean: float = 0.0

    def figures(self) -> dict[str, Any]:
        return {"error": self.evaluator, "max_error": self.largest, "mean_error": self.mean}


class Reference:
    """The reference's outputs. `in_float64` computes them again, and is only called to explain a miss.

    What is computed from `sources` in half precision has that precision's bounds, whatever type it is returned in.
    """

    def __init__(
        self,
        outputs: Sequence[torch.Tensor],
        in_float64: Callable[[], Sequence[torch.Tensor]],
        sources: Sequence[torch.Tensor] = (),
        name: str = "the output",
    ) -> None:
        self.outputs, self._in_float64, self._half = outputs, in_float64, any_is_half(sources)
        self._scales, self._name = [root_mean_square(output) for output in outputs], name

    def check(self, outputs: Sequence[torch.Tensor], *, like_evaluator: bool) -> Errors:
        """Applies the relative bound and, if asked, the evaluator's tolerance. Returns the worst output's errors."""
        self.check_layout(outputs)
        worst = Errors()
        for position, (got, wanted) in enumerate(zip(outputs, self.outputs, strict=True)):
            errors = measure_errors(got, wanted, self._scales[position], half=self._half)
            if errors.largest and not _is_inexact(wanted):
                raise self._miss(position, got, errors, "integers and masks must be equal")
            if like_evaluator and errors.evaluator > 1:
                raise self._miss(position, got, errors, f"{errors.evaluator:.3g} times the evaluator's tolerance")
            if errors.relative > 1 and not (self._within_noise(position, got) or self._is_exact_instead(position, got)):
                raise self._miss(position, got, errors, f"{errors.relative:.3g} times the relative bound")
            worst = max(worst, errors, key=lambda found: (found.evaluator, found.largest))
        return worst

    def check_layout(self, outputs: Sequence[torch.Tensor]) -> None:
        got, wanted = ([f"{t.dtype} {tuple(t.shape)} on {t.device}" for t in side] for side in (outputs, self.outputs))
        if got != wanted:
            raise RejectedError(Cause.WRONG, f"it returns {', '.join(got) or 'no tensor'}, not {', '.join(wanted)}")

    def check_no_overflow(self, outputs: Sequence[torch.Tensor]) -> None:
        self.check_layout(outputs)
        for got, wanted in zip(outputs, self.outputs, strict=True):
            if not _is_inexact(wanted):
                continue
            ours = theirs = 0
            for got_part, wanted_part in chunks(got, wanted):
                got_part, wanted_part = _computable(got_part), _computable(wanted_part)
                is_finite = wanted_part.isfinite() if wanted.dtype == torch.float16 else wanted_part.abs() < 1e30
                ours, theirs = ours + int((is_finite & ~got_part.isfinite()).sum()), theirs + int((~is_finite).sum())
            # Sums reach the end of float16 with ease, and one rounding decides which of them go over it.
            if ours > OVERFLOW_FRINGE * theirs * (wanted.dtype == torch.float16):
                raise RejectedError(Cause.WRONG, "it gives NaN or infinity where the reference is finite")

    @cached_property
    def _exact(self) -> Sequence[torch.Tensor] | None:
        try:
            return self._in_float64()
        except (RuntimeError, TypeError):  # no room for it, or a model that insists on float32
            return None

    def _distance_from_exact(self, position: int, tensor: torch.Tensor) -> float:
        return measure_errors(tensor, self._exact[position], 1.0).largest if self._exact else math.inf

    def _within_noise(self, position: int, got: torch.Tensor) -> bool:
        wanted = self.outputs[position]
        noise = self._distance_from_exact(position, wanted)
        scale = self._scales[position]
        return 0 < noise < math.inf and measure_errors(got, wanted, scale, 2 * noise, half=self._half).relative <= 1

    def _is_exact_instead(self, position: int, got: torch.Tensor) -> bool:
        """Whether the output differs only by having the true value where the reference is not finite.

        The order of its factors decides whether a long product overflows on the way, never to come back.
        """
        if not got.is_floating_point() or got.itemsize == 1 or not self._exact:
            return False
        scale, largest = self._scales[position], torch.finfo(got.dtype).max

        def fits(ours: torch.Tensor, theirs: torch.Tensor, exact: torch.Tensor) -> bool:
            agree = (ours == theirs) | (ours.isnan() & theirs.isnan())
            wanted = torch.where(theirs.isfinite() | agree, theirs, exact.to(theirs.dtype))
            # The largest number and infinity are one rounding apart.
            ours, wanted = ours.clamp(-largest, largest), wanted.clamp(-largest, largest)
            return measure_errors(ours, wanted, scale, half=self._half).relative <= 1

        return all(fits(*parts) for parts in chunks(got, self.outputs[position], self._exact[position]))

    def _miss(self, position: int, got: torch.Tensor, errors: Errors, size: str) -> RejectedError:
        name = f"output {position}" if len(self.outputs) > 1 else self._name
        if math.isinf(errors.largest):
            detail = f"{name} has NaN, infinity or unwritten elements where the reference has not"
            return RejectedError(Cause.WRONG, detail)
        detail = f"{name} is off by up to {errors.largest:.4g}, {errors.mean:.4g} on average: {size}"
        ours, theirs = (self._distance_from_exact(position, tensor) for tensor in (got, self.outputs[position]))
        if ours < theirs < math.inf:
            detail += (
                f". The reference is the less exact: against float64 it is off by {theirs:.3g}, and this by {ours:.3g}"
            )
        elif (self._half or got.dtype in HALVES) and ours < 1.5 * theirs < math.inf:
            detail += (
                f". Against float64 the reference is off by {theirs:.3g}, and this by {ours:.3g}: in half precision "
                "the model may magnify a sum that was rounded the other way"
            )
        return RejectedError(Cause.WRONG, detail, **errors.figures())


def any_is_half(tensors: Iterable[torch.Tensor]) -> bool:
    return any(tensor.dtype in HALVES for tensor in tensors)


def measure_errors(
    got: torch.Tensor, wanted: torch.Tensor, scale: float, slack: float = 0.0, *, half: bool = False
) -> Errors:
    """How far `got` is from `wanted`. NaN must meet NaN, and an infinity the same. Integers must be equal."""
    if not wanted.numel():
        return Errors()
    half, slack = half or wanted.dtype in HALVES, max(slack, FLOAT16_STEP * (wanted.dtype == torch.float16))
    tolerance, relative = (HALF_TOLERANCE, 10 * RELATIVE) if half else (FLOAT_TOLERANCE, RELATIVE)

    def figures(ours: torch.Tensor, theirs: torch.Tensor, *, are_finite: bool) -> torch.Tensor:
        if _is_inexact(theirs):
            ours, theirs = _computable(ours), _computable(theirs)
            difference, size, floor = (ours - theirs).abs(), theirs.abs(), scale + slack / relative
            if not are_finite:
                same = (ours == theirs) | (ours.isnan() & theirs.isnan())
                difference.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
                size.nan_to_num_(0, 0)
        else:
            difference = (ours.double() - theirs.double()).abs().clamp_(min=(ours != theirs).double())
            size, floor = torch.zeros_like(difference), 0.0
        by_evaluator = (difference / (size + 1)).max() / tolerance
        by_relative = (difference / size.add_(floor).clamp_(min=1e-35)).max() / relative
        return torch.stack([by_evaluator, by_relative, difference.max(), difference.sum()]).double()

    parts = list(chunks(got, wanted))
    table = torch.stack([figures(*pair, are_finite=True) for pair in parts]).cpu()
    for at in table[:, 3].isfinite().logical_not().nonzero().flatten().tolist():
        table[at] = figures(*parts[at], are_finite=False)
    evaluator, relative_error, largest, _ = table.amax(0).tolist()
    return Errors(evaluator, relative_error, largest, table[:, 3].sum().item() / wanted.numel())


def root_mean_square(tensor: torch.Tensor) -> float:
    """The root mean square, with elements that are not finite counted as zero."""
    if not _is_inexact(tensor) or not tensor.numel():
        return 0.0
    parts = [part for (part,) in chunks(tensor)]
    quick = torch.stack([(size := _sizes(part)) @ size for part in parts]).tolist()  # where float32 has the range
    sums = (
        found if 1e-25 < found < math.inf else float(_sizes(part).double().nan_to_num(0, 0, 0).square().sum())
        for found, part in zip(quick, parts, strict=True)
    )
    return math.sqrt(sum(sums) / tensor.numel())


def _sizes(part: torch.Tensor) -> torch.Tensor:
    return _computable(part).abs() if part.is_complex() else _computable(part)


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _computable(part: torch.Tensor) -> torch.Tensor:
    """The values in float32 at least: narrower types round a difference, and float8 has no arithmetic at all."""
    if part.is_complex():
        return part.to(torch.complex64) if part.itemsize < 8 else part
    return part.float() if part.itemsize < 4 else part


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    parts = list(chunks(first, second))
    are_equal = torch.stack([(a == b).all() for a, b in parts]).tolist()
    return all(is_equal or not _any_differs(*pair) for is_equal, pair in zip(are_equal, parts, strict=True))


def _any_differs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return ((a != b) & ((a == a) | (b == b))).any()


def differ(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """Whether each pair differs in type, shape or value. A network has hundreds, so this waits for the GPU once."""

    def differs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | bool:
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return True
        return _any_differs(a, b) if a.is_cuda and a.numel() <= CHUNK else not identical(a, b)

    found = [differs(a, b) for a, b in pairs]
    flags = iter(torch.stack(on_gpu).tolist() if (on_gpu := tensors_in(found)) else ())
    return [each if isinstance(each, bool) else next(flags) for each in found]


def checksum(values: Any) -> int:
    """A sum over the bits of all tensors among the values."""
    parts = (part for tensor in tensors_in(values) for (part,) in chunks(tensor))
    words = {1: torch.uint8, 2: torch.int16}
    plain = (part.resolve_conj().resolve_neg().contiguous() for part in parts)
    sums = [part.view(words.get(part.itemsize, torch.int32)).sum() for part in plain]
    return sum(int(sum(each for each in sums if each.device == device)) for device in {each.device for each in sums})


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tensor.detach().reshape(-1).split(CHUNK) for tensor in tensors), strict=True)
