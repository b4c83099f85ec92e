"""Eq. 9, and four bounds on the query's risk R_{N+1}(f_N) from observed losses (Theorems 5a-5d).

Each holds with probability 1 - delta. Only `markov_certificate` is capped at `loss_max`, so
the others show how far they are from saying anything.
"""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from icl_companion.theory.paths import require_laws, require_states
from icl_companion.theory.validation import (
    require,
    require_finite,
    require_nonnegative,
    require_positive,
    require_probability,
)


def printed_allowance(n_blocks: int, beta: float, delta: float, loss_max: float = 1.0) -> float:
    """What Eq. 9 adds to its first term and the discrepancy."""
    _check(n_blocks, delta, loss_max)
    require_nonnegative(beta=beta)
    return beta + 2 * loss_max * math.sqrt(2 * math.log(2 / delta) / n_blocks)


def stability_bound(
    emp: Float[Tensor, "..."] | float,
    disc: Float[Tensor, "..."] | float,
    n_blocks: int,
    beta: float,
    contraction: float,
    delta: float,
    loss_max: float = 1.0,
) -> Float[Tensor, "..."]:
    """Theorem 5a: any beta-stable predictor, on a Markov chain with this contraction lambda."""
    _check(n_blocks, delta, loss_max)
    require_nonnegative(beta=beta)
    require(0 <= contraction < 1, f"contraction must lie in [0, 1), not {contraction}")
    tau = 1 / (1 - contraction)
    spread = tau * (2 * n_blocks * beta + (1 + contraction) * loss_max)
    return _add(emp, disc) + tau * beta + spread * math.sqrt(-math.log(delta) / (2 * n_blocks))


def prequential_terms(
    states: Int[Tensor, "*batch blocks"],
    running_losses: Float[Tensor, "*batch times kinds"],
) -> tuple[Float[Tensor, "*batch blocks"], Float[Tensor, "*batch blocks"]]:
    """loss(f_{t-1}, Z_t) and Delta_t, for t = 1..N, from the losses of f_0..f_N on each kind."""
    require_states(states, running_losses.shape[-1])
    rows = (*states.shape[:-1], states.shape[-1] + 1)
    require(running_losses.shape[:-1] == rows, "running_losses must have shape (..., N + 1, K)")
    earlier, final = running_losses[..., :-1, :], running_losses[..., -1:, :]
    return earlier.gather(-1, states.long().unsqueeze(-1)).squeeze(-1), (final - earlier).amax(-1)


def prequential_bound(
    states: Int[Tensor, "*batch blocks"],
    running_losses: Float[Tensor, "*batch times kinds"],
    disc: Float[Tensor, "..."] | float,
    delta: float,
    loss_max: float = 1.0,
    *,
    weights: Float[Tensor, " blocks"] | None = None,
) -> Float[Tensor, "..."]:
    """Theorem 5b: any process and predictor. `disc` must use the same weights, by default 1/N."""
    online, change = prequential_terms(states, running_losses)
    n_blocks = states.shape[-1]
    _check(n_blocks, delta, loss_max)
    _check_losses("running_losses", running_losses, loss_max)
    if weights is None:
        weights = online.new_full((n_blocks,), 1 / n_blocks)
    require_laws(1, weights=weights)
    require(len(weights) == n_blocks, "weights needs one entry for each demonstration")
    deviation = loss_max * math.sqrt(weights.square().sum() * -math.log(delta) / 2)
    return _add((online + change) @ weights, disc) + deviation


def finite_alphabet_bound(
    emp: Float[Tensor, "..."] | float,
    disc: Float[Tensor, "..."] | float,
    n_blocks: int,
    n_kinds: int,
    delta: float,
    loss_max: float = 1.0,
) -> Float[Tensor, "..."]:
    """Theorem 5c: any process and predictor, when there are K kinds of labelled block."""
    _check(n_blocks, delta, loss_max)
    log_events = _log_subsets(n_kinds) - math.log(delta)
    return _add(emp, disc) + loss_max * math.sqrt(log_events / (2 * n_blocks))


def markov_certificate(
    states: Int[Tensor, "... blocks"],
    losses: Float[Tensor, "... kinds"],
    delta: float,
    loss_max: float = 1.0,
) -> Float[Tensor, "..."]:
    """Theorem 5d: any predictor on a homogeneous Markov chain, from the data alone.

    `losses` is the final predictor's loss on each state. Leading dimensions broadcast.

    >>> cycle = torch.arange(1000) % 2  # ends in state 1, which has always led to state 0
    >>> round(markov_certificate(cycle, torch.tensor([0.0, 1.0]), delta=0.05).item(), 3)
    0.13
    """
    _check_losses("losses", losses, loss_max)
    n_kinds = losses.shape[-1]
    require_states(states, n_kinds)
    _check(states.shape[-1], delta, loss_max)
    sizes = zip(reversed(states.shape[:-1]), reversed(losses.shape[:-1]), strict=False)
    broadcast = all(a == b or 1 in (a, b) for a, b in sizes)
    require(broadcast, "the leading dimensions of states and losses must broadcast")

    aligned = (states[..., :-1] == states[..., -1:]).long()
    exits = aligned.new_zeros(*states.shape[:-1], n_kinds)
    exits = exits.scatter_add(-1, states[..., 1:].long(), aligned).double()
    m = exits.sum(-1)
    log_events = math.log(n_kinds) + _log_subsets(n_kinds) + (m * (m + 1)).log() - math.log(delta)
    bound = (exits * losses).sum(-1) / m + loss_max * (log_events / (2 * m)).sqrt()
    return torch.where(m > 0, bound, loss_max).clamp(max=loss_max).to(losses.dtype)


def _log_subsets(n_kinds: int) -> float:
    """log(2^K - 2). A single kind has no proper subset and no deviation, so any value serves."""
    require_positive(n_kinds=n_kinds)
    return math.log(max(2**n_kinds - 2, 1))


def _add(emp: Tensor | float, disc: Tensor | float) -> Tensor:
    emp, disc = (
        x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64) for x in (emp, disc)
    )
    require_finite(emp=emp, disc=disc)
    return emp + disc


def _check(n_blocks: int, delta: float, loss_max: float) -> None:
    require_positive(n_blocks=n_blocks, loss_max=loss_max)
    require_probability(delta=delta)


def _check_losses(name: str, losses: Tensor, loss_max: float) -> None:
    require_positive(loss_max=loss_max)
    floats = losses.is_floating_point() and losses.ndim > 0 and losses.shape[-1] > 0
    require(floats, f"{name} must be floats, one for each kind of block")
    inside = not losses.numel() or (losses.amin() >= 0) & (losses.amax() <= loss_max)
    require(inside, f"{name} must be finite and lie between 0 and loss_max = {loss_max}")
