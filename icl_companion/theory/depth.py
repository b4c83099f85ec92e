"""How an error grows with depth (Lemma 9), and the constant that drives it.

Distances between prompts are measured in the norm max_j |x_j|, the largest over the tokens.
"""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from icl_companion.theory.sampling import normal
from icl_companion.theory.transformer import Layer
from icl_companion.theory.validation import require, require_nonnegative, require_positive


def prompt_norm(x: Float[Tensor, "*batch tokens dim"]) -> Float[Tensor, "*batch"]:
    """The length of the longest token."""
    return torch.amax(torch.linalg.vector_norm(x, dim=-1), dim=-1)


def token_spread(x: Float[Tensor, "*batch tokens dim"]) -> Float[Tensor, "*batch"]:
    """The largest distance of a token from their mean, over `prompt_norm`. Zero is collapse."""
    size = prompt_norm(x).clamp(min=torch.finfo(x.dtype).tiny)
    return prompt_norm(x - x.mean(-2, keepdim=True)) / size


def geometric_sum(lipschitz: float, depth: int) -> float:
    """Eq. 13's G = 1 + L_T + ... + L_T^(depth - 1). Infinite once L_T^depth overflows.

    >>> geometric_sum(2.0, 3), geometric_sum(1.0, 12)
    (7.0, 12.0)
    """
    require_nonnegative(lipschitz=lipschitz, depth=depth)
    require(depth == int(depth), f"depth must be a whole number, not {depth}")
    if lipschitz == 1 or depth <= 1:
        return float(depth)
    try:
        if 0.5 < lipschitz < 2:  # the power minus 1 would cancel its leading digits
            return math.expm1(depth * math.log(lipschitz)) / (lipschitz - 1)
        return (math.pow(lipschitz, depth) - 1) / (lipschitz - 1)
    except OverflowError:
        return math.inf


def layer_lipschitz(m_f: float, m_v: float, score_bound: float) -> float:
    """L_T = M_F M_V (1 + 2s): a certified constant for one head, under any mask, on the R-ball.

    `score_bound` is s = R^2 |W_Q^T W_K| / sqrt(d_k). It must cover every pair of points of the
    ball, not only the tokens of one prompt.

    >>> layer_lipschitz(m_f=4.0, m_v=1.0, score_bound=0.5)
    8.0
    """
    require_nonnegative(m_f=m_f, m_v=m_v, score_bound=score_bound)
    return m_f * m_v * (1 + 2 * score_bound)


def certified_lipschitz(layer: Layer, radius: float, *, m_f: float | None = None) -> float:
    """An upper bound on a layer's L_T, on prompts whose tokens have length at most `radius`.

    `m_f` is a Lipschitz constant of the FFN, if one below |W_2| |W_1| is known.
    """
    require_nonnegative(radius=radius)

    def norm(matrix: Tensor) -> float:
        return float(torch.linalg.matrix_norm(matrix, ord=2))

    m_f = norm(layer.w_2) * norm(layer.w_1) if m_f is None else m_f
    scores = radius**2 * layer.w_q.mT @ layer.w_k / math.sqrt(layer.w_k.shape[-2])
    heads = zip(layer.w_v, scores, strict=True)
    return math.hypot(*(layer_lipschitz(m_f, norm(w_v), norm(a)) for w_v, a in heads))


def estimated_lipschitz(
    function: Callable[[Tensor], Tensor],
    x: Float[Tensor, "tokens dim"],
    *,
    generator: torch.Generator,
    iterations: int = 50,
) -> float:
    """A lower bound on L_T, never a certificate: how far the Jacobian at `x` stretches a change.

    For each output token, alternate between the best unit change of every input token and the
    direction in which that change moves the output. Each round can only raise the estimate.
    """
    require_positive(iterations=iterations)
    jacobian = torch.autograd.functional.jacobian(function, x, vectorize=True)
    moved = normal(*jacobian.shape[:2], generator=generator, dtype=x.dtype, device=x.device)
    for _ in range(iterations):
        change = normalize(torch.einsum("ja,jaib->jib", normalize(moved, dim=-1), jacobian), dim=-1)
        moved = torch.einsum("jaib,jib->ja", jacobian, change)
    return float(prompt_norm(moved))
