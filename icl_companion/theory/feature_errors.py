"""Closed forms for the error of random features as estimates of K = exp(x . y)."""

from typing import Literal, get_args

import torch
from jaxtyping import Float
from scipy import special, stats
from torch import Tensor

from icl_companion.theory.validation import require, require_finite, require_positive

Estimator = Literal["positive", "hyperbolic", "trigonometric", "orthogonal"]


def mean_squared_error(
    x: Float[Tensor, "... dim"], y: Float[Tensor, "... dim"], n_directions: int, kind: Estimator
) -> Float[Tensor, "..."]:
    """E (phi(x) . phi(y) - K)^2 with M directions; "orthogonal" is Eq. 3 on orthogonal ones."""
    require(kind in get_args(Estimator), f"kind must be one of {get_args(Estimator)}, not {kind!r}")
    require_positive(n_directions=n_directions)
    require_finite(x=x, y=y)
    a, b = (x + y).square().sum(-1), (x - y).square().sum(-1)
    match kind:
        case "positive":
            relative = a.expm1()
        case "hyperbolic":
            relative = a.cosh() - 1
        case "trigonometric":
            relative = b.cosh() - 1
        case "orthogonal":
            relative = a.expm1() + _orthogonal_covariance(a, n_directions, x.shape[-1])
    return (2 * (x * y).sum(-1)).exp() * relative / n_directions


def _orthogonal_covariance(a: Tensor, n_directions: int, dim: int) -> Tensor:
    """A term's relative covariance with the others of its frame, summed, on average."""
    frames, remainder = divmod(n_directions, dim)
    pairs = frames * dim * (dim - 1) + remainder * (remainder - 1)
    joint = a.new_tensor(special.hyp1f1(dim, dim / 2, a.numpy(force=True) / 2))
    return pairs / n_directions * (joint * (-a).exp() - 1)


def truncated_mean(
    x: Float[Tensor, "... dim"], y: Float[Tensor, "... dim"], radius: float
) -> Float[Tensor, "..."]:
    """E phi(x) . phi(y) for Eq. 3 when omega is conditioned on |omega| <= radius."""
    require_positive(radius=radius)
    require_finite(x=x, y=y)
    dim, a = x.shape[-1], (x + y).square().sum(-1).numpy(force=True)
    kept = stats.ncx2.cdf(radius**2, dim, a) / stats.chi2.cdf(radius**2, dim)
    return torch.exp((x * y).sum(-1)) * x.new_tensor(kept)
