"""Attention with the softmax kernel replaced by an approximation."""

import torch
from jaxtyping import Float
from torch import Tensor

from icl_companion.theory.attention import absorb_scale, causal_mask, check_attention_arguments


def prf_attention(
    q: Float[Tensor, "... queries dim"],
    k: Float[Tensor, "... keys dim"],
    v: Float[Tensor, "... keys dim_v"],
    omega: Float[Tensor, "features dim"],
    *,
    causal: bool = False,
    prefix: int = 0,
) -> Float[Tensor, "... queries dim_v"]:
    """Eq. 1 with exp(q . k) replaced by phi(q) . phi(k) of Eq. 3."""
    check_attention_arguments(q, k, v, causal, prefix)
    q, k = absorb_scale(q), absorb_scale(k)
    log_q, log_k = q @ omega.mT, k @ omega.mT - k.square().sum(-1, keepdim=True) / 2
    scores = torch.logsumexp(log_q.unsqueeze(-2) + log_k.unsqueeze(-3), dim=-1)
    if causal:
        seen = causal_mask(q.shape[-2], k.shape[-2], prefix=prefix, device=q.device)
        scores = scores.masked_fill(~seen, -torch.inf)
    return scores.softmax(-1) @ v
