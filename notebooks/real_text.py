# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Notebook: more demonstrations, and better ones, on real text
#
# We measure a pretrained model's loss on the same queries under many prompts: with more
# demonstrations, with demonstrations from another domain or century, and with demonstrations that a
# selector chose. What we find about the model is recorded as values. The checks test the apparatus.

# %% tags=["parameters"]
# Seed of every random draw.
seed: int = 0
# Where to compute: cpu, cuda, cuda:1, ...
device: str = "cpu"
# A causal language model: its Hugging Face name, or its folder.
model: str = "distilbert/distilgpt2"
# Independent groups, each with demonstrations and queries of its own.
groups: int = 16  # in [2, 1e4]; quick 2
# Queries in a group from each of the three sources of queries.
queries_per_source: int = 3  # in [1, 1e3]; quick 1
# Tokens in each demonstration and in the query, L.
block_length: int = 24  # in [2, 512]; quick 12
# Tokens at the start of a query that a selector may see. Only the rest are scored.
cue_length: int = 8  # in [1, 511]; quick 6
# Numbers of demonstrations to try, N.
block_counts: list[int] = [1, 4, 16]  # in [1, 4096]; quick [1, 2]
# Demonstrations in a prompt when eras are compared.
n_blocks: int = 4  # in [1, 4096]; quick 2
# Demonstrations that a selector picks.
n_select: int = 2  # in [1, 4096]; quick 1
# The first year of each era of addresses.
eras: list[int] = [1796, 1846, 1896, 1946, 1996]  # in [1790, 2020]; quick [1796, 1896, 1996]
# Years in an era.
era_years: int = 30  # in [2, 240]

# %%
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from icl_companion.errors import InputError
from icl_companion.models.corpora import Document, corpus_hash, load_corpus, sample_blocks
from icl_companion.models.loading import load_model
from icl_companion.models.scoring import prompt_losses, start_token
from icl_companion.models.selection import block_states, bm25_scores, cosine_scores, mmd_scores
from icl_companion.report import (
    Colour,
    Estimate,
    Record,
    choose_device,
    mean,
    new_figure,
    plot_estimates,
    require_memory,
    z_threshold,
)

record = Record()
generator = torch.Generator().manual_seed(seed)
block_counts, eras = sorted(set(block_counts)), sorted(set(eras))
pool_size = groups * (len(eras) + 1) * n_blocks
if len(eras) < 2 or len(block_counts) < 2:
    raise InputError("eras and block_counts must each hold at least two different numbers.")
if cue_length >= block_length:
    raise InputError("cue_length must be less than block_length, or no token is left to score.")
if n_select > pool_size:
    raise InputError(f"n_select is {n_select}, and the pool has only {pool_size} blocks.")

lm = load_model(model, device=choose_device(device))
record.source(model, lm.revision)
newline = lm.encode("\n")
most = max(*block_counts, n_blocks, n_select)
longest = most * (block_length + len(newline)) + block_length
lm.require_fits(longest, f"A prompt of {most} demonstrations of block_length {block_length}")
n_queries = 3 * groups * queries_per_source
require_memory(
    (pool_size + 3 * n_queries) * block_length * lm.network.config.hidden_size
    + n_queries * (8 * pool_size + 8 * longest * (len(eras) + len(block_counts))),
    groups=groups,
    queries_per_source=queries_per_source,
    n_blocks=n_blocks,
)

# %% [markdown]
# ## The text
#
# A *source* is one era of State of the Union addresses, or the King James Bible. Its documents
# supply demonstrations and queries in turn, so that no document supplies both.

# %%
addresses, bible = load_corpus("addresses"), load_corpus("bible")
record.source("addresses", corpus_hash(addresses))
record.source("bible", corpus_hash(bible))

sources: dict[str, Sequence[Document]] = {
    f"{first}-{first + era_years - 1}": [
        d for d in addresses if 0 <= (d.year or 0) - first < era_years
    ]
    for first in eras
}
era_names = list(sources)
sources["Bible"] = bible
for name, documents in sources.items():
    if len(documents) < 2:
        raise InputError(f"The era {name} has fewer than two addresses. Raise era_years.")
early, recent = era_names[0], era_names[-1]
asked = [recent, early, "Bible"]  # the sources of queries
other_domain = {recent: "Bible", "Bible": recent}
record.value("early_era", early)
record.value("recent_era", recent)
record.value("eras", len(eras))
record.value("queries", n_queries)
record.value("scored_tokens", block_length - cue_length)
record.value("pool_size", pool_size)

# %% [markdown]
# Each group gets a run of demonstrations from every source. Some text recurs between documents, so
# we pass over any query that shares eight tokens in a row with a demonstration.


# %%
def draw(documents: Sequence[Document], count: int) -> Tensor:
    return sample_blocks(documents, lm.encode, count, block_length, generator=generator)


def runs_of_eight(block: Tensor) -> set[tuple[int, ...]]:
    tokens = block.tolist()
    return {tuple(tokens[i : i + 8]) for i in range(len(tokens) - 7)}


demonstrations = {}  # (groups, blocks, block_length) for each source
for name, documents in sources.items():
    count = max(n_blocks, *block_counts) if name in other_domain else n_blocks
    demonstrations[name] = draw(documents[::2], groups * count).view(groups, count, -1)
seen = set().union(
    *(runs_of_eight(b) for run in demonstrations.values() for b in run.flatten(0, 1))
)

count, kept = groups * queries_per_source, []
for name in asked:
    fresh = [b for b in draw(sources[name][1::2], 2 * count + 8) if not runs_of_eight(b) & seen]
    if len(fresh) < count:
        raise InputError(f"Most queries from {name} repeat a demonstration. Choose smaller sizes.")
    kept += fresh[:count]
queries = torch.stack(kept)
source_of = np.repeat(asked, count)
group_of = np.tile(np.repeat(range(groups), queries_per_source), len(asked))

decode = lm.tokenizer.decode
examples = [(decode(q[:cue_length]), decode(q[cue_length:])) for q in queries[::count]]
table = pd.DataFrame(examples, index=pd.Index(asked, name="source"), columns=["cue", "scored"])
record.table("examples", table.reset_index())

# %% [markdown]
# ## One reading for three experiments
#
# A prompt is its demonstrations, each ended by a line break, and then the query. We list every
# prompt that the first three experiments need and score them in one call, which reads each run of
# demonstrations once. `loss[source, N]` then has one entry for each query that met that condition.


# %%
def context(blocks: Tensor, query: int) -> list[int]:
    """All that the model reads before the scored tokens."""
    shown = [token for block in blocks.tolist() for token in block + newline]
    return shown + list(queries[query, :cue_length].tolist())


def score(prompts: dict[tuple[Any, ...], Tensor]) -> "pd.Series[float]":
    """The loss under each prompt. A key starts with the query's number."""
    contexts = [context(blocks, key[0]) for key, blocks in prompts.items()]
    losses = prompt_losses(lm, contexts, [queries[key[0], cue_length:] for key in prompts])
    return pd.Series(losses.tolist(), index=pd.MultiIndex.from_tuples(list(prompts)))


prompts: dict[tuple[Any, ...], Tensor] = {}
for query, (own, group) in enumerate(zip(source_of, group_of, strict=True)):
    prompts[query, "none", 0] = queries[:0]
    conditions = [(name, n) for name in other_domain for n in block_counts if own in other_domain]
    conditions += [(name, n_blocks) for name in sources if own != "Bible"]
    prompts |= {(query, name, n): demonstrations[name][group, :n] for name, n in conditions}
scored = score(prompts)
loss: Any = scored.unstack([1, 2])
alone = loss["none", 0]

# %% [markdown]
# The shortcut must change nothing. We hold a few prompts, the longest among them, to a plain
# forward pass.


# %%
def plain_loss(blocks: Tensor, query: int) -> float:
    target = queries[query, cue_length:]
    tokens = torch.tensor([[start_token(lm), *context(blocks, query), *target[:-1].tolist()]])
    logits = lm.network(tokens.to(lm.network.device), logits_to_keep=len(target)).logits[0]
    return torch.nn.functional.cross_entropy(logits.cpu(), target).item()


keys = sorted(prompts, key=lambda key: len(prompts[key]))
tried = [keys[i] for i in np.linspace(0, len(keys) - 1, 6, dtype=int)]
gap = np.max([abs(plain_loss(prompts[key], key[0]) - scored.loc[key]) for key in tried])
record.value("worst_shortcut", gap, samples=len(tried))
record.check("Losses on shared prefixes equal those of plain forward passes", gap, "<=", 1e-4)

# %% [markdown]
# Every result is a difference taken within a query. Queries of one group share demonstrations, so
# we average within each group first, and take the interval over the groups.


# %%
def paired(by_query: Any, source: str | None = None) -> Estimate:
    """The mean of a quantity over the queries that have it, or over those from one source."""
    values = by_query.dropna()
    values = values[source_of[values.index] == source] if source else values
    return mean(values.groupby(group_of[values.index]).mean())


def tabulate(estimates: dict[Any, Estimate], *names: str) -> pd.DataFrame:
    rows = [(*key, e.value, e.low, e.high) for key, e in estimates.items()]
    return pd.DataFrame(rows, columns=[*names, "mean", "low", "high"])


def plot_rows(ax: Axes, estimates: Sequence[Estimate], shift: float = 0, **style: Any) -> None:
    """One estimate a row, from the top down."""
    errors = np.array([(e.value - e.low, e.high - e.value) for e in estimates]).T
    rows = -np.arange(len(estimates)) - shift
    ax.errorbar([e.value for e in estimates], rows, xerr=errors, elinewidth=1, capsize=2, **style)


record.value("loss_alone", paired(alone))

# %% [markdown]
# ## More demonstrations
#
# Recent addresses and the Bible each serve as the other's mismatched domain. If one were simply the
# better text to read, it would win on both sides.

# %%
from_recent = pd.Series(source_of == recent)
aligned = loss[recent][block_counts].where(from_recent, loss["Bible"][block_counts], axis=0)
mismatched = loss["Bible"][block_counts].where(from_recent, loss[recent][block_counts], axis=0)
aligned, mismatched = aligned[source_of != early], mismatched[source_of != early]
fewest, longest_run = block_counts[0], block_counts[-1]

record.value("fewest_blocks", fewest)
record.value("most_blocks", longest_run)
for label, n in {"fewest": fewest, "most": longest_run}.items():
    record.value(f"aligned_{label}_recent", paired(aligned[n] - alone, recent))
    record.value(f"aligned_{label}_bible", paired(aligned[n] - alone, "Bible"))
    record.value(f"mismatched_{label}", paired(mismatched[n] - alone))
    record.value(f"mismatch_cost_{label}", paired(mismatched[n] - aligned[n]))
record.value("aligned_growth", paired(aligned[longest_run] - aligned[fewest]))
record.value("mismatched_growth", paired(mismatched[longest_run] - mismatched[fewest]))

# %% [markdown]
# Zero in the figure is the loss of the same query with no demonstrations.

# %%
kinds = {
    "aligned": (aligned, Colour.MEASURED, "o-"),
    "mismatched": (mismatched, Colour.CONTROL, "s-"),
}
changes = {
    (own, kind, n): paired(losses[n] - alone, own)
    for own in other_domain
    for kind, (losses, _, _) in kinds.items()
    for n in block_counts
}
figure, axes = new_figure(2, sharey=True)
for ax, own in zip(axes, other_domain, strict=True):
    ax.axhline(0, color=Colour.BASELINE, linestyle="--", label="no demonstrations")
    for kind, (_, colour, fmt) in kinds.items():
        estimates = [changes[own, kind, n] for n in block_counts]
        plot_estimates(ax, block_counts, estimates, color=colour, fmt=fmt, label=kind)
    ax.set(title=f"Queries: {own}", xlabel="demonstrations $N$", xscale="log")
    ax.set_xticks(block_counts, map(str, block_counts))
    ax.minorticks_off()
axes[0].set_ylabel("change in loss, nats a token")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
record.figure(
    "more_demonstrations",
    figure,
    tabulate(changes, "queries", "demonstrations", "N"),
    alt="The change in loss against the number of demonstrations, for queries from recent "
    "addresses and from the Bible. In both, mismatched demonstrations lie above aligned ones.",
)

# %% [markdown]
# ## Drift
#
# Queries from the first and the last era each meet demonstrations from every era. The reference is
# the query's own era. One number sums it up: each query's least-squares slope of loss on the
# centuries between it and its demonstrations.

# %%
by_source = loss.xs(n_blocks, axis=1, level=1)[list(sources)][source_of != "Bible"]
own_era = by_source[recent].where(from_recent, by_source[early])
own_year = np.where(source_of[by_source.index] == recent, eras[-1], eras[0])
centuries = np.abs(np.array(eras) - own_year[:, None]) / 100
centred = centuries - centuries.mean(1, keepdims=True)
slope = (by_source[era_names] * centred).sum(axis=1) / (centred**2).sum(1)

record.value("drift_slope", paired(slope))
record.value("drift_slope_recent", paired(slope, recent))
record.value("drift_slope_early", paired(slope, early))
record.value("aligned_early", paired(own_era - alone, early))
record.value("nearest_era_recent", paired(by_source[era_names[-2]] - own_era, recent))
record.value("nearest_era_early", paired(by_source[era_names[1]] - own_era, early))

# %% [markdown]
# The slope takes the cost to be linear in time. The figure shows each era by itself.

# %%
drift = {
    (own, name): paired((alone if name == "none" else by_source[name]) - own_era, own)
    for own in (recent, early)
    for name in (*era_names, "none")
}
figure, axes = new_figure(2, sharey=True)
for ax, own in zip(axes, (recent, early), strict=True):
    without = drift[own, "none"]
    ax.axhspan(without.low, without.high, color=Colour.BASELINE, alpha=0.15, linewidth=0)
    ax.axhline(without.value, color=Colour.BASELINE, linestyle="--", label="no demonstrations")
    estimates = [drift[own, name] for name in era_names]
    plot_estimates(ax, eras, estimates, fmt="o-", label="demonstrations from one era")
    ax.set(title=f"Queries: {own}", xlabel="first year of the demonstrations' era", xticks=eras)
axes[0].set_ylabel("loss minus loss with own era")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
record.figure(
    "drift",
    figure,
    tabulate(drift, "queries", "demonstrations"),
    alt="Extra loss against the era of the demonstrations. For recent queries it grows towards the "
    "past, and for early queries towards the present. A band marks the loss with none.",
)

# %% [markdown]
# ## Does an estimated discrepancy predict the loss?
#
# `distances` is all that a selector knows. It cuts each query down to its first `visible` tokens
# before it does anything else. Signs are set so that more always means further apart.

# %%
pool = torch.cat([demonstrations[name][g, :n_blocks] for g in range(groups) for name in sources])
pool_states = block_states(lm, pool)


def distances(queries: Tensor, visible: int, together: int = 1) -> dict[str, Tensor]:
    """From each query to each run of `together` blocks of the pool: (queries, runs)."""
    cues = queries[:, :visible]
    runs = [torch.cat(pool_states[i : i + together]) for i in range(0, len(pool), together)]
    texts = [decode(run.flatten()) for run in pool.split(together)]
    states = block_states(lm, cues)
    return {
        "MMD": mmd_scores(runs, states),
        "cosine": -cosine_scores(runs, states),
        "BM25": -bm25_scores(texts, [decode(cue) for cue in cues]),
    }


# %% [markdown]
# Each query from an address has already met one prompt from every source. We rank those prompts by
# distance and by loss, and take Spearman's correlation within the query. Random distances are the
# control. A distance that ties all the prompts gets a correlation of zero.


# %%
def spearman(x: pd.DataFrame, y: pd.DataFrame) -> Any:
    a, b = (z.rank(axis=1) - (z.shape[1] + 1) / 2 for z in (x, y))
    return ((a * b).sum(axis=1) / ((a**2).sum(axis=1) * (b**2).sum(axis=1)) ** 0.5).fillna(0)


rows = by_source.index.tolist()
to_prompts = distances(queries[rows], cue_length, together=n_blocks)
to_prompts["random"] = torch.rand(to_prompts["MMD"].shape, generator=generator)
apart = {
    method: pd.DataFrame(
        far.view(len(rows), groups, -1).numpy()[range(len(rows)), group_of[rows]],
        index=rows,
        columns=list(sources),
    )
    for method, far in to_prompts.items()
}
scopes = {"all sources": list(sources), "addresses only": era_names}
rho = {
    (scope, method): spearman(far[names], by_source[names])
    for scope, names in scopes.items()
    for method, far in apart.items()
}
for method in apart:
    record.value(f"rho_{method.lower()}", paired(rho["all sources", method]))
    record.value(f"rho_eras_{method.lower()}", paired(rho["addresses only", method]))
for method in ("cosine", "BM25"):
    lead = rho["all sources", "MMD"] - rho["all sources", method]
    record.value(f"rho_mmd_minus_{method.lower()}", paired(lead))
in_one_row = [pd.DataFrame(z.to_numpy().reshape(1, -1)) for z in (apart["MMD"], by_source)]
record.value("rho_pooled", spearman(*in_one_row)[0], samples=by_source.size)

# Under random ranks, one query's correlation over k prompts has variance 1 / (k - 1), exactly.
record.check(
    "Random distances do not predict the loss (in standard errors)",
    abs(rho["all sources", "random"].mean()) * (len(rows) * (len(sources) - 1)) ** 0.5,
    "<=",
    z_threshold(),
)

# %% [markdown]
# To see the size of the effect, and not only its order, we also average the loss at each rank.

# %%
order = apart["MMD"].to_numpy().argsort(1)
relative = by_source.sub(by_source.mean(axis=1), axis=0).to_numpy()
ranked = pd.DataFrame(np.take_along_axis(relative, order, 1), index=rows)
by_rank = {("loss by MMD rank", rank + 1): paired(ranked[rank]) for rank in range(len(sources))}
correlations = {key: paired(values) for key, values in rho.items()}

figure, (left, right) = new_figure(2)
ranks = range(1, len(sources) + 1)
left.axhline(0, color=Colour.BASELINE, linestyle="--")
plot_estimates(left, ranks, list(by_rank.values()), fmt="o-")
left.set(title="Loss by rank", xlabel="prompt's rank by MMD, closest first", xticks=ranks)
left.set_ylabel("loss minus the query's mean")
right.axvline(0, color=Colour.BASELINE, linestyle="--")
looks = [(-0.12, Colour.MEASURED, "o"), (0.12, Colour.ALTERNATIVE, "s")]
for scope, (shift, colour, fmt) in zip(scopes, looks, strict=True):
    estimates = [correlations[scope, method] for method in apart]
    plot_rows(right, estimates, shift, color=colour, fmt=fmt, label=scope)
right.set_yticks(-np.arange(len(apart)), list(apart))
right.set(title="Correlation with loss", xlabel="Spearman, within a query")
figure.legend(loc="outside upper right", ncols=2)
record.figure(
    "prediction",
    figure,
    tabulate(by_rank | correlations, "quantity", "rank or distance"),
    alt="Left: the loss of a prompt against its rank by MMD, rising from closest to furthest. "
    "Right: the correlation of MMD, cosine, BM25 and random distances with the loss.",
)

# %% [markdown]
# ## Selection
#
# The pool is every demonstration of the last experiment. A selector takes the `n_select` closest to
# the cue and puts the closest last. One more selector cheats: it is BM25, shown the whole query.


# %%
def select(queries: Tensor) -> dict[str, Tensor]:
    """Each selector's picks from the pool, (queries, n_select)."""
    far = distances(queries, cue_length)
    texts = [decode(block) for block in pool]
    far["BM25, cheating"] = -bm25_scores(texts, [decode(query) for query in queries])
    # A tie is settled by a fixed shuffle, so that it favours no source.
    return {
        method: shuffle[d[:, shuffle].argsort(stable=True)[:, :n_select]].flip(-1)
        for method, d in far.items()
    }


shuffle = torch.randperm(len(pool), generator=generator)
picks = select(queries)

# %% [markdown]
# To test for a leak we give each query the scored tokens of another, and select again. An honest
# selector cannot notice. The cheat must.

# %%
swapped = torch.cat([queries[:, :cue_length], queries[:, cue_length:].roll(count, 0)], dim=1)
moved = {m: int((again != picks[m]).any(-1).sum()) for m, again in select(swapped).items()}
cheat_moved = moved.pop("BM25, cheating")
record.check("Changing the scored tokens changes no honest selection", sum(moved.values()), "<=", 0)
record.check("It does change the selections of the selector that cheats", cheat_moved, ">=", 1)

# %% [markdown]
# Now we score what each selector chose, beside a random choice and no demonstrations.

# %%
picks["random"] = torch.rand(n_queries, len(pool), generator=generator).topk(n_select).indices
chosen: Any = score(
    {(q, m): pool[p[q]] for m, p in picks.items() for q in range(n_queries)}
).unstack()
chosen["none"] = alone

pool_source = np.tile(np.repeat(list(sources), n_blocks), groups)
for method in ("MMD", "cosine", "BM25", "random"):
    matches = pool_source[picks[method].numpy()] == source_of[:, None]
    record.value(f"own_source_{method.lower()}", paired(pd.Series(matches.mean(1))))
record.value("mmd_minus_none_recent", paired(chosen["MMD"] - chosen["none"], recent))
record.value("mmd_minus_none_early", paired(chosen["MMD"] - chosen["none"], early))
record.value("cheat_gain", paired(chosen["BM25, cheating"] - chosen["BM25"]))

pairs = [(m, "random") for m in ("MMD", "cosine", "BM25")]
pairs += [("MMD", "none"), ("MMD", "cosine"), ("MMD", "BM25")]
rows_of_table = []
for first, second in pairs:
    e = paired(chosen[first] - chosen[second])
    record.value(f"{first}_minus_{second}".lower(), e)
    lower = first if e.high < 0 else second if e.low > 0 else "not resolved"
    interval = f"{e.low:+.3f} to {e.high:+.3f}"
    rows_of_table.append((f"{first} minus {second}", f"{e.value:+.3f}", interval, lower))
columns = ["comparison", "nats a token", "95% interval", "lower loss"]
record.table("comparisons", pd.DataFrame(rows_of_table, columns=columns))

# %% [markdown]
# The average hides a difference between the sources of queries, so we show each as well.

# %%
colours = dict.fromkeys(["MMD", "cosine", "BM25"], Colour.MEASURED)
colours |= {"none": Colour.BASELINE, "BM25, cheating": Colour.CONTROL}
gains = {
    (own or "all", method): paired(chosen[method] - chosen["random"], own)
    for own in (None, *asked)
    for method in colours
}
figure, axes = new_figure(4, height=2.8, sharex=True, sharey=True)
for ax, own in zip(axes, ("all", *asked), strict=True):
    ax.axvline(0, color=Colour.BASELINE, linestyle="--")
    for row, (method, colour) in enumerate(colours.items()):
        plot_rows(ax, [gains[own, method]], row, color=colour, fmt="o")
    ax.set_title("All queries" if own == "all" else own)
axes[0].set_yticks(-np.arange(len(colours)), list(colours))
figure.supxlabel("loss minus loss with random demonstrations, nats a token", fontsize=10)
record.figure(
    "selection",
    figure,
    tabulate(gains, "queries", "selector"),
    alt="For all queries and for each source of queries, the loss under each selector minus the "
    "loss under random demonstrations, with intervals. Left of the dashed line is better.",
)
