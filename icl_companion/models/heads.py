"""Captures what each attention head of a pretrained model receives and returns."""

import math
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from icl_companion.theory.attention import absorb_scale, causal_mask

_IMPLEMENTATION = "icl_capture"
_captured: ContextVar[list["Heads"] | None] = ContextVar("captured", default=None)


@dataclass(frozen=True)
class Heads:
    """One layer's heads. Each tensor is `(batch, heads, tokens, dim)`.

    `q` and `k` include any rotary embedding, and scores are q . k / sqrt(dim) whatever scale the
    model uses. Under grouped-query attention `k` and `v` are repeated, one copy a head.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    output: Tensor  # as the model itself computed it
    visible: Tensor  # (batch or 1, 1, queries, keys): True where a query sees a key

    def weights(self) -> Tensor:
        """Eq. 1's attention weights, `(batch, heads, queries, keys)`."""
        scores = absorb_scale(self.q) @ absorb_scale(self.k).mT
        return scores.masked_fill(~self.visible, -math.inf).softmax(-1)


def install_capture(network: Any) -> None:
    """Route a model's attention through `_attend`, which computes it as torch always does."""
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    # Without a mask function of the same name, padding and sliding windows are silently dropped.
    AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    network.set_attn_implementation(_IMPLEMENTATION)


def capture_heads(network: Any, tokens: Tensor, **inputs: Any) -> list[Heads]:
    """Each layer's heads on `tokens`, `(batch, tokens)`. Other keywords go to the model."""
    layers: list[Heads] = []
    reset = _captured.set(layers)
    try:
        with torch.no_grad():
            network.base_model(tokens.to(network.device), **{"use_cache": False} | inputs)
    finally:
        _captured.reset(reset)
    return layers


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    output, _ = sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    if (layers := _captured.get()) is not None:
        if scaling := options.get("scaling"):
            q = q * (scaling * math.sqrt(q.shape[-1]))
        k, v = (z.repeat_interleave(q.shape[1] // z.shape[1], dim=1) for z in (k, v))
        if attention_mask is None:
            visible = causal_mask(q.shape[-2], k.shape[-2], device=q.device)[None, None]
        else:  # a mask of numbers is added to the scores
            visible = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0
        layers.append(Heads(q, k, v, output.transpose(1, 2), visible))
    return output, None
