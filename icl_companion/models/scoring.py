"""A language model's loss on many prompts, reading each prefix that they share only once.

The prompts form a tree, with a branch wherever two of them part. We lay its tokens out in a row,
give each the position that it has in its own prompt, and let it attend to its ancestors alone.
A causal model then computes exactly what it would on each prompt by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from icl_companion.errors import InputError
from icl_companion.models.loading import LanguageModel

Tokens = Sequence[int] | Tensor
_PACK = 384  # new tokens a pass: fewer leave the products small, more waste masked attention


@dataclass(frozen=True)
class _Branch:
    index: int  # among the caller's prompts
    inputs: list[int]
    target: list[int]  # predicted by the last len(target) inputs
    shared: int  # leading inputs that the branch before has already read


def start_token(lm: LanguageModel) -> int:
    """What every prompt begins with, so that even an empty context predicts a first token."""
    for source in (lm.tokenizer, lm.network.config):
        for name in ("bos_token_id", "eos_token_id"):
            if isinstance(token := getattr(source, name, None), int):
                return token
    raise InputError(f"{lm.name} has no token that starts or ends a text.")


def token_ids(lm: LanguageModel, tokens: Tokens, what: str) -> list[int]:
    """`tokens` as a list, refused if the model lacks one of them."""
    ids = tokens.tolist() if isinstance(tokens, Tensor) else list(tokens)
    size = lm.network.get_input_embeddings().num_embeddings
    if not all(isinstance(token, int) and 0 <= token < size for token in ids):
        raise InputError(f"{what} must hold token ids, whole numbers from 0 to {size - 1:,}.")
    return ids


def query_losses(lm: LanguageModel, prefix: Tokens, queries: Sequence[Tokens] | Tensor) -> Tensor:
    """Each query's mean loss, in nats a token, after one shared `prefix`, which may be empty."""
    return prompt_losses(lm, [prefix] * len(queries), queries)


def prompt_losses(
    lm: LanguageModel, contexts: Sequence[Tokens] | Tensor, targets: Sequence[Tokens] | Tensor
) -> Tensor:
    """Each target's mean loss, in nats a token, after its own context: `(prompts,)`."""
    means = [losses.mean().item() for losses in token_losses(lm, contexts, targets)]
    return torch.tensor(means, dtype=torch.float64)


def token_losses(
    lm: LanguageModel, contexts: Sequence[Tokens] | Tensor, targets: Sequence[Tokens] | Tensor
) -> list[Tensor]:
    """-log p of each token of each target, given `start_token`, its context and its own past.

    Lengths may differ and a context may be empty. Pass all prompts in one call, in any order:
    what they share is found here. The losses are float64, on the CPU.
    """
    losses: dict[int, Tensor] = {}
    cache, path = DynamicCache(), torch.arange(0)
    for pack in _packs(_branches(lm, contexts, targets)):
        cache = _keep(cache, path[: pack[0].shared])
        scored, path = _read(lm.network, pack, cache)
        losses.update(zip((branch.index for branch in pack), scored, strict=True))
    return [losses[index] for index in range(len(targets))]


def _branches(
    lm: LanguageModel, contexts: Sequence[Tokens] | Tensor, targets: Sequence[Tokens] | Tensor
) -> list[_Branch]:
    if len(contexts) != len(targets):
        raise InputError(f"There are {len(contexts)} contexts for {len(targets)} targets.")
    start, prompts = start_token(lm), []
    for index, (context, target) in enumerate(zip(contexts, targets, strict=True)):
        if not (scored := token_ids(lm, target, "A target")):
            raise InputError(f"Target {index + 1} is empty, so it has no loss.")
        # The last token is predicted but never read, which makes room for the first.
        inputs = [start, *token_ids(lm, context, "A context"), *scored[:-1]]
        _require_whole_attention(lm, len(inputs))
        prompts.append((inputs, scored, index))

    branches: list[_Branch] = []
    for inputs, scored, index in sorted(prompts):  # neighbours now share the most
        before = branches[-1].inputs if branches else []
        limit = min(len(before), len(inputs) - len(scored))  # a branch makes its own logits
        shared = next((i for i in range(limit) if inputs[i] != before[i]), limit)
        branches.append(_Branch(index, inputs, scored, shared))
    return branches


def _require_whole_attention(lm: LanguageModel, n_tokens: int) -> None:
    lm.require_fits(n_tokens, "A prompt")
    # Our mask replaces the model's own, so it must not reach past a window.
    window = getattr(lm.network.config, "sliding_window", None)
    if window and n_tokens > window:
        raise InputError(
            f"A prompt is {n_tokens:,} tokens, and {lm.name} attends to a window of {window:,}."
        )


def _packs(branches: list[_Branch]) -> Iterator[list[_Branch]]:
    pack: list[_Branch] = []
    size = 0
    for branch in branches:
        new = len(branch.inputs) - branch.shared
        if pack and size + new > _PACK:
            yield pack
            pack, size = [], 0
        pack.append(branch)
        size += new
    if pack:
        yield pack


def _keep(cache: DynamicCache, slots: Tensor) -> DynamicCache:
    """The keys and values in these slots alone, so that memory is one prompt's and one pack's."""
    kept = DynamicCache()
    layers: list[Any] = cache.layers if len(slots) else []
    for index, layer in enumerate(layers):
        kept.update(layer.keys[:, :, slots], layer.values[:, :, slots], index)
    return kept


@torch.no_grad()
def _read(network: Any, pack: list[_Branch], cache: DynamicCache) -> tuple[list[Tensor], Tensor]:
    """One forward pass. Returns each branch's losses, and the last one's slots in the cache."""
    cached = pack[0].shared
    tokens = [token for branch in pack for token in branch.inputs[branch.shared :]]
    visible = torch.zeros(len(tokens), cached + len(tokens), dtype=torch.bool)
    path, end, positions, scored = torch.arange(cached), 0, [], []
    for branch in pack:
        own = torch.arange(branch.shared, len(branch.inputs))
        rows = torch.arange(end, end := end + len(own))
        path = torch.cat([path[: branch.shared], cached + rows])
        visible[rows[:, None], path] = own[:, None] >= torch.arange(len(path))
        positions.append(own)
        scored.append(rows[-len(branch.target) :])

    on = network.device
    plain = len(pack) == 1 and not cached  # torch is faster when told that a mask is causal
    logits = network(
        torch.tensor([tokens], device=on),
        attention_mask=None if plain else visible[None, None].to(on),
        position_ids=torch.cat(positions)[None].to(on),
        cache=cache,
        use_cache=True,
        logits_to_keep=torch.cat(scored).to(on),
    ).logits[0]
    labels = torch.tensor([token for branch in pack for token in branch.target], device=on)
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none").cpu().double()
    return list(losses.split([len(branch.target) for branch in pack])), path
