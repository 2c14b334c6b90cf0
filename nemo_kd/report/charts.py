"""The geometry of a line chart, for the page to draw as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nemo_kd.runs.reading import Series

WIDTH, HEIGHT = 264, 150  # of the plotting area
_MAX_POINTS = 250
_MAX_DOTS = 30


class Point(NamedTuple):
    step: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Line:
    label: str
    points: str
    band: str  # from the lowest to the highest value, where points stand for several steps
    dots: list[tuple[float, float]]
    last: str
    not_finite: list[int]  # steps


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: dict[str, Series], last_step: int, percent: bool = False) -> Chart:
    reduced = {label: _reduce(values) for label, values in series.items()}
    every = [point for points in reduced.values() for point in points]
    y_ticks = _ticks(min((p.low for p in every), default=0), max((p.high for p in every), default=1))
    last_step = max(last_step, 1)
    x_ticks = [tick for tick in _ticks(0, last_step) if tick <= last_step and tick == int(tick)]
    x, y = _scale(0, last_step, WIDTH), _scale(y_ticks[-1], y_ticks[0], HEIGHT)
    show = (lambda value: f"{100 * value:.4g}%") if percent else number

    def line(label: str, points: list[Point]) -> Line:
        values = series[label]
        outline = [(p.step, p.high) for p in points] + [(p.step, p.low) for p in reversed(points)]
        return Line(
            label=label,
            points=" ".join(f"{x(p.step)},{y(p.mean)}" for p in points),
            band=" ".join(f"{x(step)},{y(value)}" for step, value in outline) if len(values) > _MAX_POINTS else "",
            dots=[(x(p.step), y(p.mean)) for p in points] if len(points) <= _MAX_DOTS else [],
            last=show(values[max(values)]),
            not_finite=[step for step, value in values.items() if not math.isfinite(value)],
        )

    return Chart(
        title=title,
        lines=[line(label, points) for label, points in reduced.items()],
        x_ticks=[(x(tick), number(tick)) for tick in x_ticks],
        y_ticks=[(y(tick), show(tick)) for tick in y_ticks],
    )


def number(value: float) -> str:
    """Four significant digits, in few characters."""
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < 1e15:
            return f"{value / unit:.4g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:.4g}"


def _reduce(series: Series) -> list[Point]:
    """A bounded number of points, whatever the run's length. A one-step spike survives in `high`."""
    finite = [(step, value) for step, value in series.items() if math.isfinite(value)]
    size = math.ceil(len(finite) / _MAX_POINTS) or 1
    points = []
    for start in range(0, len(finite), size):
        steps, values = zip(*finite[start : start + size], strict=True)
        points.append(Point(sum(steps) / len(steps), sum(values) / len(values), min(values), max(values)))
    return points


def _ticks(low: float, high: float) -> Sequence[float]:
    """Round values that enclose the range, far enough apart to differ in `number`."""
    if high - low <= abs(high) / 100:
        margin = abs(high) / 100 or 1
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= (high - low) / 5)
    return [index * gap for index in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def _scale(start: float, end: float, length: int) -> Callable[[float], float]:
    return lambda value: round((value - start) / (end - start) * length, 1)
