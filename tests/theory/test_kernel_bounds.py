import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial.hermite_e import hermegauss, hermevander
from scipy.special import factorial

from icl_companion.theory import kernel_bounds as bounds
from icl_companion.theory.attention import softmax_attention
from icl_companion.theory.kernels import prf_attention, taylor_attention
from icl_companion.theory.sampling import normal
from icl_companion.theory.validation import ArgumentError


@given(st.floats(0.01, 3), st.integers(0, 8), st.lists(st.floats(-1, 1), min_size=1, max_size=6))
def test_the_taylor_bound_holds_for_the_worst_values(s, order, scores):
    bound = bounds.taylor_bound(s, order)
    if bound < math.inf:
        k = s * torch.tensor(scores, dtype=torch.float64)[:, None]
        q, identity = torch.ones(1, 1).double(), torch.eye(len(k)).double()
        change = taylor_attention(q, k, identity, order) - softmax_attention(q, k, identity)
        assert change.abs().sum() <= bound + 1e-14


def test_the_taylor_bound_is_nearly_attained_at_small_scores():
    q, signs = torch.ones(1, 1).double(), torch.tensor([[1.0], [-1.0]]).double()
    error = taylor_attention(q, 0.01 * signs, signs, 2) - softmax_attention(q, 0.01 * signs, signs)
    assert 0.98 < error.abs() / bounds.taylor_bound(0.01, 2) <= 1


def test_closed_forms():
    rho = math.e / 6
    assert bounds.taylor_bound(1, 2, 5) == pytest.approx(5 * rho / (1 - rho))
    assert bounds.printed_taylor_bound(1, 2, 10, 5) == pytest.approx(50 * rho)
    assert bounds.fixed_prompt_bound(0.5, 100, 0.25, 2) == pytest.approx(1.2 * (math.e - 1) ** 0.5)
    series = bounds.hermite_series(0.5, 2)
    assert bounds.all_prompts_bound(0.5, 2, 100, 0.25, 2) == pytest.approx(1.2 * series)


@pytest.mark.parametrize(("r", "dim"), [(0.01, 1), (0.5, 2), (1, 64), (5, 8)])
def test_the_series_matches_high_precision(r, dim):
    terms = (
        mpmath.mpf(2 * r) ** j * mpmath.sqrt(mpmath.rf(dim, j)) / mpmath.factorial(j)
        for j in range(1, 500)
    )
    assert bounds.hermite_series(r, dim) == pytest.approx(float(mpmath.fsum(terms)), rel=1e-12)


def test_the_series_is_the_sum_of_the_hermite_norms():
    """The proof's terms in two dimensions, by quadrature, against the closed form."""
    nodes, weights = hermegauss(40)
    squares = weights / weights.sum() @ hermevander(nodes, 30) ** 2 / factorial(np.arange(31))
    by_degree = np.convolve(squares, squares)[1:31]
    total = np.sqrt(by_degree / factorial(np.arange(1, 31))).sum()
    assert bounds.hermite_series(0.5, 2) == pytest.approx(total, rel=1e-10)


@given(st.floats(0, 5), st.integers(1, 128))
def test_all_prompts_cost_more_than_one(r, dim):
    one = bounds.fixed_prompt_bound(r, 64, 0.1)
    assert one <= bounds.all_prompts_bound(r, dim, 64, 0.1) * (1 + 1e-12)


def test_the_rms_bound_is_six_times_the_error_at_small_norms(generator):
    """Keys +-r with values +-1: the error is r times the mean of omega, to first order."""
    r, signs = 0.01, torch.tensor([[1.0], [-1.0]]).double()
    omega = normal(4000, 16, 1, generator=generator)
    error = prf_attention(torch.zeros(1, 1).double(), r * signs, signs, omega)
    assert 6 * error.square().mean().sqrt() == pytest.approx(bounds.rms_bound(r, 16), rel=0.05)


def test_limits():
    assert bounds.taylor_bound(0, 3) == bounds.rms_bound(0, 1) == bounds.hermite_series(0, 3) == 0
    assert bounds.taylor_bound(2, 1) == bounds.taylor_relative_error(1e3, 5) == math.inf
    assert bounds.rms_bound(1e200, 1) == bounds.hermite_series(1e3, 64) == math.inf


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (bounds.taylor_bound, (-1, 2), "score_bound"),
        (bounds.taylor_bound, (1, -2), "order"),
        (bounds.printed_taylor_bound, (1, 2, 0), "n_tokens"),
        (bounds.rms_bound, (1, 0), "n_features"),
        (bounds.fixed_prompt_bound, (1, 8, 1), "delta"),
        (bounds.all_prompts_bound, (math.nan, 2, 8, 0.1), "norm_bound"),
        (bounds.all_prompts_bound, (1, 0, 8, 0.1), "dim"),
    ],
)
def test_bad_arguments_are_named(function, arguments, name):
    with pytest.raises(ArgumentError, match=name):
        function(*arguments)
