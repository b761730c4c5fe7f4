"""Where a scatter plot's dots, line and ticks go. The template draws them."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from autotune.search.store.records import Trial

WIDTH, HEIGHT = 440, 268
LEFT, RIGHT, TOP, BOTTOM = 58, 424, 28, 222
OFF_SCALE_Y = 10  # a row above the plot, for trials that failed or are far slower than the rest
LOG_FROM = 4.0  # slowest over fastest


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]
    log: bool = False

    def position(self, value: float, start: float, end: float) -> float:
        low, high, value = (math.log(each) if self.log else each for each in (self.low, self.high, value))
        return round(start + (end - start) * (value - low) / (high - low), 1)


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    kind: str  # "plain", "spill", "failed" or "winner"
    trial: Trial


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    dots: Sequence[Dot]
    line: str  # an SVG path, or empty


def progress(trials: Sequence[Trial], winner: int | None, rejected: Collection[int]) -> Chart | None:
    points = [(float(trial.number), trial) for trial in sorted(trials, key=lambda trial: trial.number)]
    return _chart("Best time over trials", "trial", points, winner, rejected, best_so_far=True)


def against(
    name: str, label: str, figure: Callable[[Trial], float | None], trials: Sequence[Trial], winner: int | None
) -> Chart | None:
    """A chart of time against a figure, or None where no timed trial has it."""
    points = [(x, trial) for trial in trials if _ms(trial) and (x := figure(trial)) is not None]
    return _chart(f"Time against {name}", label, points, winner, (), best_so_far=False)


def _chart(
    title: str,
    label: str,
    points: Sequence[tuple[float, Trial]],
    winner: int | None,
    rejected: Collection[int],
    *,
    best_so_far: bool,
) -> Chart | None:
    times = [ms for _, trial in points if (ms := _ms(trial))]
    if not times:
        return None
    across, up = _whole_numbers([x for x, _ in points]), _times(_without_stragglers(times))
    dots, line, best = [], "", math.inf
    for value, trial in points:
        ms = _ms(trial)
        x, y = (
            across.position(value, LEFT, RIGHT),
            up.position(ms, BOTTOM, TOP) if ms and ms <= up.high else OFF_SCALE_Y,
        )
        kind = "spill" if trial.verdict.spill_bytes else "plain"
        if not ms or trial.number in rejected:
            kind = "failed"
        elif best_so_far and ms < best:
            best, line = ms, f"{line}H{x}V{y}" if line else f"M{x} {y}"
        dots.append(Dot(x, y, kind, trial))
    # A ring, drawn last: the winner's own dot still shows whether it spills.
    dots += [Dot(dot.x, dot.y, "winner", dot.trial) for dot in dots if dot.trial.number == winner]
    y_ticks = [(up.position(tick, BOTTOM, TOP), f"{tick:g}") for tick in up.ticks]
    if any(dot.y == OFF_SCALE_Y for dot in dots):
        y_ticks.append((OFF_SCALE_Y, "slower" if max(times) > up.high else "failed"))
    return Chart(
        title,
        label,
        "ms, log scale" if up.log else "ms",
        [(across.position(tick, LEFT, RIGHT), f"{tick:g}") for tick in across.ticks],
        y_ticks,
        dots,
        line and f"{line}H{RIGHT}",
    )


def _ms(trial: Trial) -> float | None:
    ms = trial.verdict.ms
    return ms if trial.verdict.passed and ms and 0 < ms < math.inf else None


def _without_stragglers(times: Sequence[float]) -> Sequence[float]:
    """The times inside Tukey's far fence, on log time: a few hopeless ones would squeeze the rest into one line."""
    if len(times) < 20:
        return times
    lower, _, upper = statistics.quantiles(times)
    fence = max(1.5 * min(times), upper * (upper / lower) ** 3)
    return [ms for ms in times if ms <= fence] if max(times) > 1.5 * fence else times


def _whole_numbers(values: Sequence[float]) -> Axis:
    margin = 0.04 * (max(values) - min(values)) or 1
    return _linear(min(values) - margin, max(values) + margin, least_step=1)


def _times(times: Sequence[float]) -> Axis:
    low, high = min(times), max(times)
    if high < LOG_FROM * low:
        margin = max(0.07 * (high - low), 0.01 * low)
        return _linear(low - margin, high + margin)
    factor = (high / low) ** 0.06
    low, high = low / factor, high * factor
    decades = math.log10(high / low)
    digits = (1, 2, 3, 5) if decades < 1.5 else (1, 3) if decades < 3.5 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [tick for power in powers for digit in digits if low <= (tick := digit * 10.0**power) <= high]
    return Axis(low, high, ticks, log=True)


def _linear(low: float, high: float, least_step: float = 0) -> Axis:
    rough = max((high - low) / 6, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= rough)
    return Axis(low, high, [n * step for n in range(max(0, math.ceil(low / step)), math.floor(high / step) + 1)])
