"""How an error grows with depth (Lemma 9), and the constant that drives it.

Distances between prompts are measured in the norm max_j |x_j|, the largest over the tokens.
"""

import math

from icl_companion.theory.validation import require, require_nonnegative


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
