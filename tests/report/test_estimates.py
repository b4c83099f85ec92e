import math

import numpy as np
import pytest
from scipy import stats

from icl_companion.errors import InputError
from icl_companion.report import choose_device, loglog_slope, mean, proportion, require_memory


def test_the_mean_has_students_interval():
    data = [1.0, 4.0, 2.0, 8.0]
    estimate = mean(data)
    assert (estimate.low, estimate.high) == pytest.approx(
        stats.ttest_1samp(data, 0).confidence_interval()
    )
    assert estimate.z_score(1) == pytest.approx(stats.ttest_1samp(data, 1).statistic)
    assert mean([3]).high == math.inf


def test_no_successes_give_the_exact_upper_limit():
    assert proportion(0, 100).high == pytest.approx(1 - 0.025 ** (1 / 100))


@pytest.mark.parametrize("errors_known", [True, False])
def test_a_slopes_interval_covers_the_truth_95_percent_of_the_time(errors_known):
    x, random = np.array([1.0, 3, 10, 50, 100]), np.random.default_rng(0)
    covered = 0
    for noise in random.normal(0, 0.02, (1000, 5)):
        y = x**-0.5 * (1 + noise)
        slope = loglog_slope(x, y, 0.02 * y if errors_known else None)
        covered += slope.low <= -0.5 <= slope.high
    assert stats.binomtest(covered, 1000, 0.95).pvalue > 1e-5


def test_what_cannot_be_done_is_refused():
    with pytest.raises(ValueError, match="finite"):
        mean([1, math.nan])
    with pytest.raises(ValueError, match="positive"):
        loglog_slope([1, 2], [1, 0])
    with pytest.raises(InputError, match="trials = 7"):
        require_memory(1e18, trials=7)
    with pytest.raises(InputError, match="'abacus'"):
        choose_device("abacus")
