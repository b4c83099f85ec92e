"""Chooses demonstrations for a query, and says what each one does in the resulting prompt."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from icl_companion.errors import InputError
from icl_companion.models.assembly import Prompt, Reading, assemble, read_prompt
from icl_companion.models.demonstrations import Demonstration, Pool, pool_of, read_demonstrations
from icl_companion.models.hub import DEFAULT_MODEL
from icl_companion.models.loading import LanguageModel, load_model
from icl_companion.models.selection import block_states, bm25_scores, cosine_scores, mmd_scores
from icl_companion.report.estimates import Estimate, mean

MAX_POOL_TOKENS = 750_000  # their states fill 2.3 GB at the default model's width


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found. A *shift* is the total variation between two next-token laws.

    `table` ranks the whole pool by `alignment`, a heuristic. The chosen rows also have, exactly:
    their `position` in the prompt, their `share` of the last token's attention (the mean over
    heads), and the `shift` and `loss_change` when the model is run again without them.
    """

    table: pd.DataFrame = field(repr=False)
    prompt: Prompt = field(repr=False)  # `prompt.text` is what to send to the model
    effective_number: float  # of demonstrations that a head attends to: the mean over heads
    order_sensitivity: Estimate  # the mean shift when the demonstrations are shuffled
    reading: Reading = field(repr=False)
    alone: Reading = field(repr=False)  # of the query with no demonstrations
    orders: pd.DataFrame = field(repr=False)  # a row for each shuffle and position in it


def diagnose(
    demonstrations: str | os.PathLike[str] | Pool | Iterable[str | tuple[str, str]],
    query: str,
    *,
    model: str | os.PathLike[str] | LanguageModel = DEFAULT_MODEL,
    n_select: int = 6,
    column: str = "",
    label_column: str = "",
    split: str = "auto",
    answer: str = "",
    measure: str = "mmd",
    n_orders: int = 16,
    seed: int = 0,
) -> Diagnosis:
    """Rank a pool for `query`, build a prompt of the best `n_select`, and take it apart.

    `demonstrations` is a file (see `read_demonstrations` for `column`, `label_column` and
    `split`), a list of texts, or a list of (text, label) pairs. `measure` is mmd, cosine or bm25.
    The best aligned goes last, next to the query; a pool smaller than `n_select` is used whole.
    The loss is that of `answer`, which the ranking never sees, or without one of the query.
    `n_orders` shuffles are drawn from `seed`. What cannot be used raises `InputError`.
    """
    query, answer = query.strip(), answer.strip()
    if not query:
        raise InputError("query is empty.")
    if measure not in ("mmd", "cosine", "bm25"):
        raise InputError(f"measure must be mmd, cosine or bm25, not {measure!r}.")
    for name, value, least in (("n_select", n_select, 1), ("n_orders", n_orders, 2)):
        if value < least:
            raise InputError(f"{name} must be at least {least}, not {value}.")
    if isinstance(source := demonstrations, str | os.PathLike):
        source = read_demonstrations(source, column=column, label_column=label_column, split=split)
    pool = (source if isinstance(source, Pool) else pool_of(source)).demonstrations
    lm = load_model(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    build = partial(assemble, lm, query=query, labelled=pool[0].label is not None, answer=answer)

    def fitting(chosen: Sequence[Demonstration], what: str) -> Prompt:
        prompt = build(chosen)
        lm.require_fits(len(prompt.tokens) + len(prompt.answer), what)
        return prompt

    # Ranking a large pool takes minutes, so first refuse what no ranking could save.
    n = min(n_select, len(pool))
    alone = fitting([], "The query")
    shortest = sorted(pool, key=lambda d: len(lm.encode(f"{d.text} {d.label or ''}")))[:n]
    fitting(shortest, f"n_select is too large: even the shortest prompt of {n:,} demonstrations")

    alignment, ranked = _alignment(lm, pool, query, measure).sort(descending=True, stable=True)
    chosen = [pool[index] for index in ranked[:n].flip(0)]
    what = f"n_select is too large: the prompt of the best {n:,} demonstrations"
    prompt = fitting(chosen, what)
    generator = torch.Generator().manual_seed(seed)
    orders = [torch.randperm(n, generator=generator).tolist() for _ in range(n_orders)]
    shuffled = [fitting([chosen[t] for t in order], what) for order in orders]

    readings: dict[str, Reading] = {}

    def read(one: Prompt) -> Reading:
        if one.text not in readings:  # few demonstrations have few orders
            readings[one.text] = read_prompt(lm, one)[0]
        return readings[one.text]

    whole = read(prompt)
    without = [read(build(chosen[:t] + chosen[t + 1 :])) for t in range(n)]
    effects = [
        {"position": t + 1, "share": _share(whole, t), **_change(whole, without[t])}
        for t in reversed(range(n))
    ]
    by_order = pd.DataFrame(
        {"order": number, "position": place + 1, "rank": n - t, "share": _share(reading, place)}
        | _change(whole, reading)
        for number, (order, reading) in enumerate(zip(orders, map(read, shuffled), strict=True), 1)
        for place, t in enumerate(order)
    )
    return Diagnosis(
        table=_table(pool, ranked.tolist(), alignment, pd.DataFrame(effects)),
        prompt=prompt,
        effective_number=effective_number(whole.shares[..., 1:-1]).nanmean().item(),
        order_sensitivity=mean(by_order.groupby("order")["shift"].first()),
        reading=whole,
        alone=read(alone),
        orders=by_order,
    )


def effective_number(shares: Tensor) -> Tensor:
    """(sum w)^2 / sum w^2 on the last axis: N for equal shares, 1 if one has all, NaN for none."""
    return shares.sum(-1).square() / shares.square().sum(-1)


def shift(one: Reading, other: Reading) -> float:
    """The total variation between two predictions: the most that any event's probability moves."""
    return (one.next_token - other.next_token).abs().sum().item() / 2


def _change(before: Reading, after: Reading) -> dict[str, float]:
    return {"shift": shift(before, after), "loss_change": after.loss - before.loss}


def _share(reading: Reading, demonstration: int) -> float:
    return reading.shares[..., 1 + demonstration].mean().item()


def _alignment(
    lm: LanguageModel, pool: Sequence[Demonstration], query: str, measure: str
) -> Tensor:
    """Higher is closer. The query has no label, so the demonstrations' labels are not compared."""
    if measure == "bm25":
        return bm25_scores([d.text for d in pool], [query])[0]
    blocks = [lm.encode(d.text) for d in pool]
    for number, (demonstration, block) in enumerate(zip(pool, blocks, strict=True), 1):
        where = f", on line {demonstration.line}," if demonstration.line else ""
        lm.require_fits(len(block) + 1, f"Demonstration {number}{where}")
    if (total := sum(map(len, blocks))) > MAX_POOL_TOKENS:
        raise InputError(
            f"The pool is {total:,} tokens, and the limit is {MAX_POOL_TOKENS:,}. "
            "The measure bm25 has no such limit."
        )
    *states, asked = block_states(lm, [*blocks, lm.encode(query)])
    return (-mmd_scores(states, [asked]) if measure == "mmd" else cosine_scores(states, [asked]))[0]


def _table(
    pool: Sequence[Demonstration], ranked: list[int], alignment: Tensor, effects: pd.DataFrame
) -> pd.DataFrame:
    rows = [
        {"rank": rank, "line": pool[i].line, "text": pool[i].text, "label": pool[i].label}
        for rank, i in enumerate(ranked, 1)
    ]
    table = pd.DataFrame(rows).dropna(axis="columns", how="all").assign(alignment=alignment.numpy())
    return table.join(effects.astype({"position": "Int64"}))
