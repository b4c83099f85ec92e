# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Notebook: the gradient step inside a pretrained model
#
# We give a downloaded language model prompts of real text, build the dual model of every attention
# head, and take the step by autograd. Then we split the step into the parts that each
# demonstration adds.

# %% tags=["parameters"]
# Seed of every random draw.
seed: int = 0
# Where to compute: cpu, cuda, cuda:1, ...
device: str = "cpu"
# A causal language model: its Hugging Face name, or its folder.
model: str = "distilbert/distilgpt2"
# Demonstrations in a prompt, N. Half come from the query's own corpus.
n_blocks: int = 8  # in [4, 4096]; quick 4
# Tokens in each demonstration and in the query, L.
block_length: int = 16  # in [2, 4096]; quick 8
# Independent sets of demonstrations. Each makes two prompts.
trials: int = 20  # in [2, 1e5]; quick 2

# %%
from dataclasses import replace

import pandas as pd
import seaborn as sns
import torch
from matplotlib.colors import PowerNorm
from torch import Tensor

from icl_companion.models.corpora import corpus_hash, load_corpus, sample_blocks
from icl_companion.models.heads import capture_heads
from icl_companion.models.loading import load_model
from icl_companion.report import (
    Colour,
    Record,
    choose_device,
    mean,
    new_figure,
    plot_estimates,
    require_memory,
)
from icl_companion.theory.attention import absorb_scale
from icl_companion.theory.dual import DualProblem, head_dual
from icl_companion.theory.features import rescaled_exact_features

record = Record()
generator = torch.Generator().manual_seed(seed)
n_training, n_tokens = n_blocks * block_length, (n_blocks + 1) * block_length
TOLERANCE = 1e-12  # rounding in float64

# %% [markdown]
# ## The model and the text
#
# The model runs in float64, so that rounding cannot hide a small mistake.

# %%
lm = load_model(model, dtype=torch.float64, device=choose_device(device))
lm.require_fits(n_tokens, "A prompt of (n_blocks + 1) * block_length")
config = lm.network.config
n_layers, n_heads = config.num_hidden_layers, config.num_attention_heads
require_memory(
    10 * n_heads * n_tokens**2 + 4 * n_layers * n_tokens * config.hidden_size,
    n_blocks=n_blocks,
    block_length=block_length,
)
corpora = {name: load_corpus(name) for name in ("addresses", "bible")}
record.source(model, lm.revision)
for name, documents in corpora.items():
    record.source(name, corpus_hash(documents))
record.value("layers", n_layers)
record.value("heads", n_layers * n_heads)

# %% [markdown]
# The first demonstration comes from either corpus at random. The rest are split between the two as
# evenly as they can be, and shuffled. Each set of demonstrations is followed once by a query from
# each corpus, so every demonstration is seen both aligned and mismatched, in the same position.


# %%
def draw_block(name: str) -> Tensor:
    return sample_blocks(corpora[name], lm.encode, 1, block_length, generator=generator)


prompts, all_sources = [], []
for _ in range(trials):
    first, offset = torch.randint(2, (2,), generator=generator).tolist()
    rest = (torch.randperm(n_blocks - 1, generator=generator) + offset) % 2
    sources = [list(corpora)[i] for i in (first, *rest.tolist())]
    demonstrations = [draw_block(name) for name in sources]
    for name in corpora:
        prompts.append(torch.cat([*demonstrations, draw_block(name)], dim=1))
        all_sources.append([*sources, name])

# %% [markdown]
# ## One layer's duals
#
# A head has no FFN of its own, so $W_F$ is the identity and the labels are the values. We predict
# the head's output in four ways: by Lemma 1, and by three controls.


# %%
def plain_factor(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Features from one eigendecomposition of the Gaussian matrix: exact only on paper."""
    z = torch.cat([q.unsqueeze(-2), k], dim=-2)
    eigenvalues, eigenvectors = torch.linalg.eigh((-(torch.cdist(z, z) ** 2) / 2).exp())
    log_size = z.square().sum(-1, keepdim=True) / 2
    size = (log_size - log_size[:, 1:].amax(-2, keepdim=True)).clamp(max=0).exp()
    phi = eigenvectors * eigenvalues.clamp(min=0).sqrt().unsqueeze(-2)
    return phi[:, 0], (size * phi)[:, 1:]


def after_step(dual: DualProblem) -> Tensor:
    return dual.predict(dual.step(eta=1.0))


def predictions(dual: DualProblem, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
    phi_q, phi_k = plain_factor(q, k)
    phi_q[(phi_k @ phi_q.unsqueeze(-1)).sum((-2, -1)) == 0] = 1  # lost every digit: D would be 0
    return {
        "Lemma 1": after_step(dual),
        "no step": dual.predict(dual.w_0),
        "$W_0 = 0$": after_step(replace(dual, w_0=torch.zeros_like(dual.w_0))),
        "plain factorisation": after_step(head_dual(phi_q, phi_k, v, n_training)),
    }


# %% [markdown]
# The loss is a sum over tokens, so the step is a sum of parts. We take each part by a step of its
# own, on its tokens alone. The prompt's very first token gets a part to itself.

# %%
spans = {"first token": slice(0, 1), "1": slice(1, block_length)}
for t in range(1, n_blocks):
    spans[str(t + 1)] = slice(t * block_length, (t + 1) * block_length)


def parts(dual: DualProblem) -> Tensor:
    """What each span adds to the prediction, `(heads, spans, dim)`."""
    alone = [
        replace(dual, inputs=dual.inputs[:, span], labels=dual.labels[:, span])
        for span in spans.values()
    ]
    return torch.stack([after_step(one) - dual.predict(dual.w_0) for one in alone], dim=1)


# %% [markdown]
# ## Every head, on every prompt
#
# The reference is the output that the model itself computed for the head, at the last token.

# %%
errors, sizes, leftovers, first_token = [], [], [], []
for tokens in prompts:
    for heads in capture_heads(lm.network, tokens):
        q, k = absorb_scale(heads.q[0, :, -1]), absorb_scale(heads.k[0])
        v, output = heads.v[0], heads.output[0, :, -1]
        phi_q, phi_k = rescaled_exact_features(q, k)
        # A sliding window hides early tokens, which is to leave them out of the training set.
        dual = head_dual(phi_q, phi_k * heads.visible[0, 0, -1, :, None], v, n_training)
        length = output.norm(dim=-1)
        ways = predictions(dual, q, k, v)
        errors.append(torch.stack([(y - output).norm(dim=-1) / length for y in ways.values()], -1))
        pieces = torch.cat([parts(dual), dual.predict(dual.w_0).unsqueeze(1)], dim=1)
        leftovers.append((pieces.sum(1) - output).norm(dim=-1) / length)
        sizes.append(pieces.norm(dim=-1) / pieces.norm(dim=-1).sum(-1, keepdim=True))
        first_token.append(heads.weights()[0, :, -1, 0])

errors = pd.DataFrame(torch.cat(errors).cpu().numpy(), columns=list(ways))
sizes = torch.stack(sizes).cpu().unflatten(0, (-1, n_layers))  # prompt, layer, head, part

# %% [markdown]
# The identity must hold in the worst case, and the first two controls must break it.

# %%
worst = errors["Lemma 1"].max(skipna=False)
record.value("worst", worst, samples=len(errors))
record.check("Every head equals its dual model after one step", worst, "<=", TOLERANCE)
leftover = torch.cat(leftovers).max()
record.check("The demonstrations' parts add up to the step", leftover, "<=", TOLERANCE)
for name, column, claim in [
    ("no_step", "no step", "Without the step the identity fails"),
    ("zero_start", "$W_0 = 0$", "Started from zero weights it fails"),
]:
    record.value(name, errors[column].median())
    record.check(claim, errors[column].median(), ">=", 1e6 * TOLERANCE)
record.value("plain_wrong", (errors["plain factorisation"] > 0.01).mean())

quantiles = errors.clip(1e-17).quantile([0, 0.25, 0.5, 0.75, 1]).T
low, lower, median, upper, high = quantiles.to_numpy().T
figure, ax = new_figure(height=2.5)
colours = [Colour.MEASURED, *[Colour.CONTROL] * 3]
ax.hlines(quantiles.index, low, high, colors=colours, linewidth=1)
ax.hlines(quantiles.index, lower, upper, colors=colours, linewidth=7)
ax.plot(median, quantiles.index, "|", color=Colour.INK, markersize=14, markeredgewidth=1.5)
ax.axvline(TOLERANCE, color=Colour.INK, linestyle=":")
ax.annotate(" tolerance of the check", (TOLERANCE, 0), va="center", fontsize=9)
ax.set(xscale="log", xlabel="relative error: range, middle half and median", ylim=(3.5, -0.5))
record.figure(
    "identity",
    figure,
    quantiles.rename(columns="quantile_{}".format).reset_index(names="prediction"),
    alt="Ranges of error over all heads on a logarithmic axis. Lemma 1 stays at rounding level. "
    "The controls without the step or without the initial weights lie far above it, and the plain "
    "factorisation ranges from rounding level to complete failure.",
)

# %% [markdown]
# ## What each demonstration adds
#
# A part's *weight* is its length divided by the sum of all the parts' lengths, with the query
# block's $W_0 \phi(q)$ counted as a part. First, every head on the first prompt.

# %%
short = {"addresses": "address", "bible": "Bible"}
names = [*spans, "query"]
labels = [f"{n}: {short[s]}" for n, s in zip(names[1:], all_sources[0], strict=True)]
example = pd.DataFrame(sizes[0].flatten(0, 1).T.numpy(), index=["first token", *labels])

figure, ax = new_figure(height=3.4)
colour_bar = {"label": "weight in the head's output", "pad": 0.02, "ticks": [0, 0.05, 0.2, 0.5, 1]}
stretch = PowerNorm(0.5, vmin=0, vmax=1)
sns.heatmap(example, cmap="viridis", norm=stretch, cbar_kws=colour_bar, rasterized=True, ax=ax)
ax.vlines(range(n_heads, example.shape[1], n_heads), 0, len(example), color="white", linewidth=0.8)
shown = range(0, n_layers, -(-n_layers // 12))
ax.set_xticks([(i + 0.5) * n_heads for i in shown], [str(i + 1) for i in shown], rotation=0)
ax.set_xlabel("layer, one column for each head")
example.columns = [f"layer{i + 1}_head{j + 1}" for i in range(n_layers) for j in range(n_heads)]
record.figure(
    "parts",
    figure,
    example.round(5).reset_index(names="part"),
    alt="A heat map with a row for the first token, each demonstration and the query block, and "
    "a column for each head. Brightness is the weight of that part in the head's output.",
)

# %% [markdown]
# Then the average over heads, with a trial's two prompts as one independent unit. To compare
# sources we leave out the first demonstration, which is special.

# %%
by_trial = sizes.mean((1, 2)).unflatten(0, (trials, 2)).mean(1)  # trial, part
by_part = [mean(column) for column in by_trial.T]
aligned = torch.tensor([[source == row[-1] for source in row[1:-1]] for row in all_sources])


def average_where(chosen: Tensor) -> Tensor:
    """The mean weight of the chosen demonstrations after the first, by trial and layer."""
    later = sizes.mean(2)[..., 2:-1]
    by_prompt = (later * chosen.unsqueeze(1)).sum(-1) / chosen.sum(-1, keepdim=True)
    return by_prompt.unflatten(0, (trials, 2)).mean(1)


same, other = average_where(aligned), average_where(~aligned)
record.value("first_token_attention", mean(torch.stack(first_token).reshape(trials, -1).mean(1)))
record.value("first_token_weight", by_part[0])
record.value("second_weight", by_part[2])
record.value("last_weight", by_part[-2])
record.value("query_weight", by_part[-1])
record.value("same_weight", mean(same.mean(1)))
record.value("other_weight", mean(other.mean(1)))
record.value("same_minus_other", mean((same - other).mean(1)))

# %% [markdown]
# The baseline on the left is the weight of a block if all blocks counted alike.

# %%
figure, (left, right) = new_figure(2)
plot_estimates(left, range(len(names)), by_part)
left.axhline(1 / (n_blocks + 1), color=Colour.BASELINE, linestyle="--", label="all blocks alike")
step = -(-n_blocks // 8)
ticks = {0: "first\ntoken"} | {t: str(t) for t in range(2, n_blocks - step + 1, step)}
left.set_xticks([*ticks, n_blocks + 1], [*ticks.values(), "query"])
left.set(title="By position", xlabel="demonstration", ylabel="mean weight", ylim=(0, None))
left.legend(loc="upper left")

rows = [("position", name, estimate) for name, estimate in zip(names, by_part, strict=True)]
for label, weights, style in [
    ("the query's corpus", same, {"fmt": "o-"}),
    ("the other corpus", other, {"fmt": "s--", "color": Colour.ALTERNATIVE}),
]:
    by_layer = [mean(column) for column in weights.T]
    plot_estimates(right, range(1, n_layers + 1), by_layer, label=label, **style)
    rows += [(label, f"layer {i + 1}", estimate) for i, estimate in enumerate(by_layer)]
right.set(title="By source", xlabel="layer", ylabel="mean weight")
right.set_ylim(0, 1.25 * right.get_ylim()[1])  # room for the legend
right.locator_params(axis="x", integer=True)
right.legend(loc="upper left")
record.figure(
    "averages",
    figure,
    pd.DataFrame([{"series": series, "at": at, **vars(e)} for series, at, e in rows]),
    alt="Left: the mean weight of each part of the prompt, by position. Right: by layer, the mean "
    "weight of a demonstration from the query's corpus and of one from the other corpus.",
)
