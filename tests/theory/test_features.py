import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

from icl_companion.theory import features
from icl_companion.theory.feature_errors import mean_squared_error, truncated_mean
from icl_companion.theory.sampling import normal
from icl_companion.theory.validation import ArgumentError

PAIR = torch.tensor([[0.5, 0.2], [0.3, -0.4]], dtype=torch.float64)
KERNEL = math.exp(PAIR[0] @ PAIR[1])


def estimate(feature_map, omega):
    phi = feature_map(PAIR, omega)
    return (phi[..., 0, :] * phi[..., 1, :]).sum(-1)


@pytest.mark.parametrize("kind", ["positive", "hyperbolic", "trigonometric"])
def test_mean_and_error_match_gaussian_quadrature(kind):
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(40))
    weights = torch.outer(weights, weights).flatten() / (2 * math.pi)
    omega = torch.cartesian_prod(nodes, nodes).unsqueeze(1)
    values = estimate(getattr(features, f"{kind}_features"), omega)
    assert (weights @ values).item() == pytest.approx(KERNEL, rel=1e-12)
    error = (weights @ (values - KERNEL) ** 2).item()
    assert mean_squared_error(*PAIR, 3, kind) == pytest.approx(error / 3, rel=1e-10)


@pytest.mark.parametrize("n_directions", [2, 5])
def test_the_orthogonal_error_matches_simulation(generator, n_directions):
    omega = features.draw_directions(200_000, n_directions, 2, generator=generator, orthogonal=True)
    assert (omega[:, 0] * omega[:, 1]).sum(-1).abs().max() < 1e-12
    squared = (estimate(features.positive_features, omega) - KERNEL) ** 2
    noise = 4.5 * squared.std() / len(squared) ** 0.5
    assert abs(squared.mean() - mean_squared_error(*PAIR, n_directions, "orthogonal")) < noise
    assert abs(squared.mean() - mean_squared_error(*PAIR, n_directions, "positive")) > noise


@pytest.mark.parametrize("frames", [[1], [3, 1], [3, 3, 2]])
def test_the_variances_of_independent_frames_add(frames, generator):
    x, y = normal(2, 3, generator=generator) / 2

    def variance_of_sum(n_directions, kind="orthogonal"):
        return n_directions**2 * mean_squared_error(x, y, n_directions, kind).item()

    parts = [variance_of_sum(n, "positive" if n == 1 else "orthogonal") for n in frames]
    assert variance_of_sum(sum(frames)) == pytest.approx(sum(parts), rel=1e-12)


def test_the_truncated_mean_matches_an_integral_over_the_disc():
    z, shrink = PAIR.sum(0).norm().item(), math.exp(-PAIR.square().sum() / 2)

    def density(r, angle):
        return shrink * math.exp(r * z * math.cos(angle) - r * r / 2) * r / (2 * math.pi)

    expected = integrate.dblquad(density, 0, 2 * math.pi, 0, 1.5)[0] / (1 - math.exp(-(1.5**2) / 2))
    assert truncated_mean(*PAIR, 1.5) == pytest.approx(expected, rel=1e-8)


@given(st.integers(1, 8), st.integers(1, 4), st.integers(0, 999))
def test_exact_features_reproduce_the_kernel_even_on_repeated_points(points, dim, seed):
    z = 0.7 * normal(2, points, dim, generator=torch.Generator().manual_seed(seed))
    z = torch.cat([z, z[:, :2]], dim=1)
    phi = features.exact_features(z)
    torch.testing.assert_close(phi @ phi.mT, (z @ z.mT).exp(), rtol=1e-9, atol=0)


def test_rescaled_features_survive_norms_that_overflow(generator):
    z = 30 * normal(9, 16, generator=generator)
    z[1:] = z[1] + 0.01 * z[1:]
    with pytest.raises(ArgumentError, match="too large"):
        features.exact_features(z)
    phi_q, phi_k = features.rescaled_exact_features(z[0], z[1:])
    kernel = phi_k @ phi_q
    torch.testing.assert_close(kernel / kernel.sum(), (z[1:] @ z[0]).softmax(0), rtol=1e-9, atol=0)


def test_rescaled_features_survive_scores_far_apart():
    k = torch.tensor([[-30.0], [29.9], [30.0]], dtype=torch.float64)
    phi_q, phi_k = features.rescaled_exact_features(k[-1], k)
    assert (phi_k @ phi_q).tolist() == pytest.approx([0, math.exp(-3), 1])


def test_rescaled_features_keep_the_keys_kernel_across_the_query(generator):
    z = normal(5, 3, generator=generator)
    kernel = (z @ z.T).exp()
    unexplained = kernel[1:, 1:] - torch.outer(kernel[0, 1:], kernel[0, 1:]) / kernel[0, 0]
    phi_q, phi_k = features.rescaled_exact_features(z[0], z[1:])
    across = phi_k - torch.outer(phi_k @ phi_q, phi_q)
    gram = across @ across.T
    torch.testing.assert_close(gram / gram.max(), unexplained / unexplained.max())
