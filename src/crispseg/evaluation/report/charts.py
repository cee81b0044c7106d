"""The report's line charts: their data, and their layout in SVG coordinates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crispseg.errors import CrispsegError
from crispseg.evaluation.comparison import Comparison
from crispseg.evaluation.outcomes import RECALLS
from crispseg.evaluation.robustness import Robustness
from crispseg.evaluation.scores import IouType, Scores

Curves = Mapping[str, Mapping[str, Sequence[tuple[float, float]]]]
"""(x, y) points, by chart title and series name."""
Chart = dict[str, Any]
"""One item for the template's `render_charts` macro."""

_PLOT_AREA = _LEFT, _TOP, _RIGHT, _BOTTOM = 48, 10, 344, 208
_MAX_POINTS, _MAX_MARKERS = 400, 30
_COLORS = ("purple", "red", "gray", "mask", "boundary", "box")
_BLUR_COLORS = ("purple", "red", "gray", "box")


@dataclass(frozen=True)
class Series:
    name: str
    points: NDArray[np.float64]
    """(N, 2), finite."""
    color: str
    """A class in the style sheet."""
    marker: tuple[float, float] | None = None
    """A point to highlight."""


def build_accuracy_charts(scores: Scores) -> list[Chart]:
    """Plot precision against recall, and F1 against the confidence threshold."""
    outcomes, charts = scores.record.outcomes, []
    for index, iou in (0, "0.50"), (5, "0.75"):
        series = [
            Series(x.title(), 100 * np.c_[RECALLS, outcomes[x].precision_curve(index)], x)
            for x in scores.measures
        ]
        title = f"Precision and recall at IoU {iou}"
        charts.append(_build_chart(title, series, "recall", "precision", [(0, 0), (100, 100)]))
    series = [_build_f1_series(scores, iou_type) for iou_type in scores.measures]
    # Another tool's scores may lie outside 0 to 1.
    thresholds = np.concatenate([[0, 1], *(line.points[:, 0] for line in series)])
    bounds = (thresholds.min(), 0), (thresholds.max(), 100)
    return [*charts, _build_chart("F1 at IoU 0.50", series, "confidence threshold", "F1", bounds)]


def _build_f1_series(scores: Scores, iou_type: IouType) -> Series:
    metrics = scores.measures[iou_type]
    threshold, best_f1 = metrics.best_conf, metrics.best_f1
    if threshold is None or best_f1 is None:
        return Series(f"{iou_type.title()}: no true positive", np.zeros((0, 2)), iou_type)
    thresholds, f1 = scores.record.outcomes[iou_type].f1_curve()
    # F1 is unknown below the lowest score, where the predictions may have been filtered.
    grid = np.linspace(min(thresholds[-1], threshold), max(thresholds[0], 1), 200)
    grid = np.union1d(grid, [threshold])
    values = np.append(0, f1)[np.searchsorted(-thresholds, -grid, "right")]
    name = f"{iou_type.title()} {best_f1:.1f} at {threshold:.2f}"
    return Series(name, np.c_[grid, 100 * values], iou_type, (threshold, best_f1))


def build_blur_chart(result: Robustness) -> Chart:
    """Plot AP against severity, for each blur type."""
    iou_type = result.clean.primary_iou_type
    clean_ap = result.clean.measures[iou_type].ap or 0
    series = [
        Series(blur, np.array(list(enumerate([clean_ap, *aps[iou_type]]))), color)
        for (blur, aps), color in zip(result.blurred.items(), _BLUR_COLORS, strict=True)
    ]
    max_ap = max(*(line.points[:, 1].max() for line in series), 1)
    return _build_chart(f"{iou_type} AP", series, "severity", bounds=[(0, 0), (5, max_ap)])


def build_whiskers(result: Comparison) -> dict[IouType, list[float]]:
    """Return the x coordinates of each difference's lower bound, value and upper bound."""
    values = np.array([(x.low, x.difference, x.high) for x in result.measures.values()])
    xs = 110 + 104 * values / max(abs(values).max(), 1)
    return dict(zip(result.measures, xs.round(1).tolist(), strict=True))


def build_training_charts(curves: Curves, x_label: str) -> list[Chart]:
    """Plot the finite points of `curves`, omitting charts that have none."""
    try:
        charts = {str(title): _build_training_series(x) for title, x in curves.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise CrispsegError(
            "curves must map chart titles to named lists of (x, y) points, "
            'such as {"Loss": {"mask": [(1, 0.9), (2, 0.7)]}}'
        ) from error
    return [_build_chart(title, series, x_label) for title, series in charts.items() if series]


def _build_training_series(curves: Mapping[str, Sequence[tuple[float, float]]]) -> list[Series]:
    series = []
    # A series named after an IoU type has that type's color, as on the rest of the page.
    colors = cycle([color for color in _COLORS if color not in curves] or _COLORS)
    for name, pairs in curves.items():
        points = np.array([(x, y) for x, y in pairs], np.float64).reshape(-1, 2)
        if len(points := points[(abs(points) < 1e300).all(axis=1)]):
            series.append(Series(str(name), points, name if name in _COLORS else next(colors)))
    return series


def _build_chart(
    title: str, series: list[Series], x_label: str, y_label: str = "", bounds: ArrayLike = ()
) -> Chart:
    """Lay out `series`. The axes span the (x, y) points `bounds`, or by default the data."""
    extent = np.array(bounds) if bounds else np.concatenate([line.points for line in series])
    xs, ys = (_compute_ticks(column.min(), column.max()) for column in extent.T)

    def project_points(points: ArrayLike) -> list[list[float]]:
        fractions = (np.reshape(points, (-1, 2)) - (xs[0], ys[0])) / (np.ptp(xs), np.ptp(ys))
        projected = (_LEFT, _BOTTOM) + fractions * (_RIGHT - _LEFT, _TOP - _BOTTOM)
        return list(projected.round(1).tolist())

    lines = []
    for line in series:
        points = project_points(_downsample_points(line.points))
        markers = points if len(points) <= _MAX_MARKERS else []
        lines.append((line, points, project_points(line.marker) if line.marker else markers))
    return {
        "title": title,
        "x_label": x_label,
        "y_label": y_label,
        "plot_area": _PLOT_AREA,
        "x_ticks": [(f"{x:,g}", project_points((x, ys[0]))[0][0]) for x in xs],
        "y_ticks": [(f"{y:,g}", project_points((xs[0], y))[0][1]) for y in ys],
        "lines": lines,
    }


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return round numbers that span `low` to `high`."""
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
        margin = abs(low) / 10 if abs(low) > 1e-30 else 1
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6.1)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [step * multiple for multiple in range(first, last + 1)]


def _downsample_points(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Average consecutive points, so that a loss logged at every step stays a small polyline."""
    if len(points) <= _MAX_POINTS:
        return points
    return np.array([part.mean(axis=0) for part in np.array_split(points, _MAX_POINTS)])
