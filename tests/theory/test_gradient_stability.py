import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from icl_companion.theory.dual import head_dual, layer_dual
from icl_companion.theory.features import draw_directions, positive_features
from icl_companion.theory.gradient_stability import (
    feature_bound,
    feature_lipschitz,
    gradient_stability,
    normaliser_bound,
    one_step_stability,
    printed_gradient_stability,
)
from icl_companion.theory.sampling import on_sphere
from icl_companion.theory.transformer import Layer
from icl_companion.theory.validation import ArgumentError

seeds = st.integers(0, 2**32).map(lambda seed: torch.Generator().manual_seed(seed))
ROUNDING = 1 + 1e-9


def dual_of(x, omega, key_bound):
    """W_V = W_F = I and W_Q = W_K = key_bound I, with a query block of one token."""
    phi = positive_features(key_bound * x, omega)
    return head_dual(phi[-1], phi, x, len(x) - 1)


@given(seeds, st.integers(1, 8), st.integers(1, 4), st.floats(0.01, 4))
def test_feature_constants_hold_in_the_ball(generator, n_features, dim, radius):
    omega = draw_directions(n_features, dim, generator=generator)
    z = radius * on_sphere(500, dim + 2, generator=generator)[:, :dim]  # uniform in the ball
    jacobians = torch.vmap(torch.func.jacrev(lambda z: positive_features(z[None], omega)[0]))(z)
    assert positive_features(z, omega).norm(dim=-1).max() <= ROUNDING * feature_bound(omega, radius)
    steepest = torch.linalg.matrix_norm(jacobians, 2).max()
    assert steepest <= ROUNDING * feature_lipschitz(omega, radius)


@pytest.mark.parametrize("direction", [0.0, 0.2, 1.0, -3.0])
@pytest.mark.parametrize("radius", [0.0, 0.3, 5.0])
def test_one_feature_attains_both_constants(direction, radius):
    omega = torch.tensor([[direction]], dtype=torch.float64)
    z = torch.linspace(-radius, radius, 10_001, dtype=torch.float64)[:, None].requires_grad_()
    phi = positive_features(z, omega)
    (slope,) = torch.autograd.grad(phi.sum(), z)
    assert phi.max().item() == pytest.approx(feature_bound(omega, radius), rel=1e-5)
    assert slope.abs().max().item() == pytest.approx(feature_lipschitz(omega, radius), rel=1e-5)


@given(seeds, st.integers(1, 3), st.integers(1, 40), st.floats(0, 2), st.floats(1e-3, 1e3))
def test_lemmas_2_and_3a_hold(generator, replaced, others, key_bound, eta):
    omega = draw_directions(4, 2, generator=generator)
    x = on_sphere(replaced + others, 2, generator=generator)
    dual = dual_of(x, omega, key_bound)
    other = dual_of(torch.cat([-x[:replaced], x[replaced:]]), omega, key_bound)
    bound = partial(
        gradient_stability, 1.0, feature_bound(omega, key_bound), eta=eta, replaced=replaced
    )

    frozen = replace(other, w_0=dual.w_0, normaliser=dual.normaliser)
    epsilon = bound(normaliser=dual.normaliser.item())
    assert (dual.gradient(eta) - frozen.gradient(eta)).norm() <= ROUNDING * epsilon
    moved = (dual.predict(dual.step(eta)) - frozen.predict(frozen.step(eta))).norm()
    assert moved <= ROUNDING * one_step_stability(epsilon, eta, dual.test_input.norm().item())

    low, high = sorted([dual.normaliser.item(), other.normaliser.item()])
    epsilon = bound(normaliser=low, drift=(len(x) - 1) * (high - low) / low)
    assert (dual.gradient(eta) - other.gradient(eta)).norm() <= ROUNDING * epsilon


def test_flipping_a_label_along_the_query_attains_lemma_2():
    phi, eta = torch.full((4, 1), 3.0, dtype=torch.float64), 0.1
    dual, other = (
        head_dual(phi[-1], phi, phi.new_tensor([[y], [1], [1], [1]]), 3) for y in (1, -1)
    )
    epsilon = (dual.gradient(eta) - other.gradient(eta)).norm().item()
    moved = (dual.predict(dual.step(eta)) - other.predict(other.step(eta))).item()
    assert moved == pytest.approx(2 / 4)
    assert one_step_stability(epsilon, eta, parameter_lipschitz=3.0) == pytest.approx(moved)


def test_a_moving_normaliser_needs_its_own_term():
    """All features have length 1, but the first token's turns to the query and raises D by half."""
    labels, phi_q = torch.ones(101, 1).double(), torch.tensor([1.0, 0.0]).double()
    phi = phi_q.new_tensor([0.02, math.sqrt(1 - 0.02**2)]).repeat(101, 1)
    dual, other = (
        head_dual(phi_q, p, labels, 100) for p in (phi, torch.cat([phi_q[None], phi[1:]]))
    )
    change = (dual.gradient(1.0) - other.gradient(1.0)).norm()
    bound = partial(gradient_stability, 1.0, 1.0, eta=1.0, normaliser=2.02)
    assert 10 * bound() < change <= bound(drift=100 * 0.98 / 2.02) < 2 * change


@pytest.mark.parametrize("replaced", [1, 3])
def test_zero_keys_break_the_printed_constant_and_attain_the_repair(generator, replaced):
    omega, x = draw_directions(8, 2, generator=generator), on_sphere(2, generator=generator)
    x = x.expand(5, 2)
    dual, other = dual_of(x, omega, 0), dual_of(torch.cat([-x[:replaced], x[replaced:]]), omega, 0)
    change = torch.linalg.matrix_norm(dual.gradient(0.1) - other.gradient(0.1), 2).item()
    step = {"eta": 0.1, "normaliser": 5.0}
    assert printed_gradient_stability(1.0, feature_lipschitz(omega, 0), 0, **step) == 0
    repaired = gradient_stability(1.0, feature_bound(omega, 0), replaced=replaced, **step)
    assert change == pytest.approx(repaired)


def test_the_printed_constant_is_the_papers():
    l_phi, m_v, m_k, m_f, r, eta, d = 2.0, 3.0, 5.0, 7.0, 11.0, 13.0, 17.0
    ours = printed_gradient_stability(m_f * m_v * r, l_phi, m_k * r, eta=eta, normaliser=d)
    assert ours == pytest.approx(2 * l_phi * m_v * m_k * m_f * r**2 / (eta * d))


def test_a_moving_start_breaks_lemma_2():
    phi = torch.ones(2, 1, dtype=torch.float64)
    labels = phi.new_tensor([[0.0], [1.0]])
    duals = [head_dual(phi[1], phi.new_tensor([[size], [1.0]]), labels, 1) for size in (1.0, 3.0)]
    assert [dual.gradient(1.0).item() for dual in duals] == [0, 0]
    assert [dual.predict(dual.step(1.0)).item() for dual in duals] == [0.5, 0.25]


@pytest.mark.parametrize("n_blocks", [3, 31, 301])
def test_a_flipped_gate_moves_the_gradient_by_one_at_every_length(generator, n_blocks):
    eye = torch.eye(2, dtype=torch.float64)[None]
    one = eye.new_ones(1)
    layer = Layer(0 * eye, 0 * eye, eye, eye.new_ones(1, 2), -one, one[None], 0 * one)
    x = eye.new_ones(2, n_blocks + 1, 2)
    x[:, 1::2, 1], x[:, -1, 1], x[1, 0, 1] = -1, 0, -1
    features = partial(positive_features, omega=draw_directions(4, 2, generator=generator))
    before, after = layer_dual(layer, x, n_blocks, features).gradient(1.0)
    assert (before - after).norm().item() == pytest.approx(1)
    assert layer(x)[:, -1, 0].tolist() == pytest.approx([1 / (n_blocks + 1), 0])


@given(st.integers(1, 12), st.floats(0.05, 0.5), st.floats(0, 0.5), st.floats(0.01, 0.99))
def test_lemma_4_by_enumerating_every_path(n, low, gap, delta):
    """X_i is 0 or 2. Its chance of 2 is `low` after a 0, and higher after a 2."""
    paths = (torch.arange(2**n)[:, None] >> torch.arange(n) & 1).double()
    chance = low + gap * torch.nn.functional.pad(paths, (1, -1))
    probability = torch.where(paths == 1, chance, 1 - chance).prod(-1)
    assert probability[2 * paths.sum(-1) < normaliser_bound(n, 2 * low, 2.0, delta)].sum() <= delta


def test_a_fair_coin_leaves_no_room_to_halve_the_margin():
    n, delta = 10_000, 0.05
    bound = normaliser_bound(n, 0.5, 1.0, delta)
    assert stats.binom.cdf(bound, n, 0.5) < delta < stats.binom.cdf((bound + n / 2) / 2, n, 0.5)


def test_a_query_drawn_last_breaks_lemma_4():
    n = 100  # all keys are 1 and q = -1, which has probability 1/2
    assert (n + 1) / math.e < normaliser_bound(n, math.cosh(1), math.e, 1e-3)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (partial(normaliser_bound, 5, 0.5, 1.0, 1.0), "delta"),
        (partial(normaliser_bound, 5, 2.0, 1.0, 0.1), "mean_bound"),
        (partial(normaliser_bound, 0, 0.5, 1.0, 0.1), "n_terms"),
        (partial(one_step_stability, math.nan, 1.0, 1.0), "epsilon"),
        (partial(gradient_stability, 1.0, 1.0, eta=0.0, normaliser=1.0), "eta"),
        (partial(printed_gradient_stability, 1.0, 1.0, 1.0, eta=1.0, normaliser=0.0), "normaliser"),
        (partial(feature_bound, torch.ones(2, 2), -1.0), "radius"),
        (partial(feature_bound, torch.ones(0, 2), 1.0), "omega"),
        (partial(feature_lipschitz, torch.full((2, 2), math.inf), 1.0), "omega"),
    ],
)
def test_bad_arguments_are_named(call, named):
    with pytest.raises(ArgumentError, match=named):
        call()
