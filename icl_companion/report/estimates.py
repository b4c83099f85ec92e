"""Estimates with 95% intervals, and the thresholds that turn them into checks."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

FALSE_ALARM = 1e-5  # the chance that a check of a true claim fails
_UPPER_QUANTILE = 0.975


@dataclass(frozen=True)
class Estimate:
    """A measured quantity, its 95% interval, its standard error and its sample count."""

    value: float
    low: float
    high: float
    standard_error: float
    samples: int

    def z_score(self, expected: float) -> float:
        """The distance from `expected`, in standard errors."""
        distance = abs(self.value - expected)
        if self.standard_error == 0:
            return math.inf if distance else 0.0
        return distance / self.standard_error


def z_threshold(comparisons: int = 1) -> float:
    """What the largest of this many z-scores exceeds with probability at most `FALSE_ALARM`.

    >>> round(z_threshold(), 2)
    4.42
    """
    return float(stats.norm.isf(FALSE_ALARM / (2 * comparisons)))


def mean(samples: Any) -> Estimate:
    """The mean of independent samples, with Student's interval (unbounded for one sample)."""
    data = _as_array(samples, "samples")
    error = data.std(ddof=1) / math.sqrt(data.size) if data.size > 1 else math.inf
    quantile = stats.t.ppf(_UPPER_QUANTILE, max(data.size - 1, 1))
    return _symmetric(data.mean(), error, quantile, data.size)


def proportion(successes: int, trials: int) -> Estimate:
    """A frequency, with the exact (Clopper-Pearson) binomial interval."""
    low, high = stats.binomtest(int(successes), int(trials)).proportion_ci()
    share = int(successes) / int(trials)
    error = math.sqrt(share * (1 - share) / trials)
    return Estimate(share, float(low), float(high), error, int(trials))


def loglog_slope(x: Any, y: Any, standard_errors: Any = None) -> Estimate:
    """The least-squares slope of log y on log x; `samples` counts the points.

    Given the standard errors of independent y, the interval is their sampling error. Without
    them it comes from the scatter about the line, which takes three points or more.

    >>> round(loglog_slope([1, 4, 16], [1, 0.5, 0.25]).value, 6)
    -0.5
    """
    x, y = _as_array(x, "x"), _as_array(y, "y")
    if x.size != y.size or min(x.min(), y.min()) <= 0 or np.unique(x).size < 2:
        raise ValueError("a log-log slope needs positive x and y, at two or more different x")
    centred = np.log(x) - np.log(x).mean()
    weights = centred / (centred @ centred)
    slope = weights @ np.log(y)
    if standard_errors is not None:
        error = math.hypot(*weights * np.asarray(standard_errors, dtype=float) / y)
        return _symmetric(slope, error, stats.norm.ppf(_UPPER_QUANTILE), x.size)
    error = stats.linregress(np.log(x), np.log(y)).stderr if x.size > 2 else math.inf
    return _symmetric(slope, error, stats.t.ppf(_UPPER_QUANTILE, max(x.size - 2, 1)), x.size)


def _symmetric(value: Any, error: Any, quantile: Any, samples: int) -> Estimate:
    value, radius = float(value), float(quantile * error)
    return Estimate(value, value - radius, value + radius, float(error), samples)


def _as_array(data: Any, name: str) -> NDArray[np.float64]:
    if hasattr(data, "detach"):
        data = data.detach().cpu()
    array: NDArray[np.float64] = np.asarray(data).astype(float).ravel()
    if not array.size or not np.isfinite(array).all():
        raise ValueError(f"{name} must hold at least one number, and only finite ones")
    return array
