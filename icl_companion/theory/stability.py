"""How far one demonstration can move a layer's prediction (Lemmas 2 and 3)."""

import math

from scipy import special

from icl_companion.theory.validation import require_nonnegative


def block_share_bound(n_blocks: float, score_bound: float) -> float:
    """The most attention that one of N + 1 equal blocks can hold: 1 / (1 + N e^(-2s)).

    >>> round(block_share_bound(9, 0.0), 12)
    0.1
    """
    require_nonnegative(n_blocks=n_blocks, score_bound=score_bound)
    # Through logarithms, since N can be too large for a float and e^(-2s) too small.
    return float(special.expit(2 * score_bound - math.log(n_blocks))) if n_blocks else 1.0


def loss_stability(
    n_blocks: float, score_bound: float, lipschitz: float, value_bound: float
) -> float:
    """Lemma 3b: replacing a block moves the loss by at most beta = 2 Lambda C / (1 + N e^(-2s)).

    `lipschitz` is Lambda, the loss's Lipschitz constant in the attention output.

    >>> round(loss_stability(9, 0.0, lipschitz=1.0, value_bound=1.0), 12)
    0.2
    """
    require_nonnegative(lipschitz=lipschitz, value_bound=value_bound)
    return 2 * lipschitz * value_bound * block_share_bound(n_blocks, score_bound)
