# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Notebook: the assumptions, measured on a pretrained model
#
# We give a language model prompts of real text and measure, head by head, each quantity that the
# theory assumes to be tame: the normaliser, the effect of one block, the norms, the error of random
# features, and growth with depth. The last cell gathers the answers in one table.

# %% tags=["parameters"]
# Seed of every random draw.
seed: int = 0
# Where to compute: cpu, cuda, cuda:1, ...
device: str = "cpu"
# A causal language model: its Hugging Face name, or its folder.
model: str = "distilbert/distilgpt2"
# Where the blocks come from: addresses or bible.
corpus: str = "addresses"
# Numbers of demonstrations, N.
block_counts: list[int] = [2, 4, 8, 16, 32]  # in [1, 4096]; quick [2, 4, 8]
# Tokens in each demonstration and in the query, L.
block_length: int = 12  # in [1, 4096]; quick 6
# Demonstrations in the prompts used for random features and for depth.
short_blocks: int = 6  # in [1, 4096]; quick 3
# Numbers of random features to try, M.
feature_counts: list[int] = [16, 64, 256, 1024, 4096]  # in [1, 1e6]; quick [16, 128, 1024]
# Independent prompts.
prompts: int = 20  # in [2, 1e5]; quick 4

# %%
import math
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator
from torch import Tensor

from icl_companion.errors import InputError
from icl_companion.models.corpora import corpus_hash, load_corpus, sample_blocks
from icl_companion.models.heads import Heads, capture_heads
from icl_companion.models.loading import load_model
from icl_companion.report import (
    Colour,
    Estimate,
    Record,
    choose_device,
    mean,
    new_figure,
    plot_estimates,
    require_memory,
)
from icl_companion.theory.attention import absorb_scale, softmax_attention, uniform_attention
from icl_companion.theory.features import draw_directions
from icl_companion.theory.kernel_bounds import rms_bound
from icl_companion.theory.kernels import prf_attention
from icl_companion.theory.sampling import on_sphere
from icl_companion.theory.stability import block_share_bound

record = Record()
generator = torch.Generator().manual_seed(seed)
on = choose_device(device)
block_counts, feature_counts = sorted(set(block_counts)), sorted(set(feature_counts))
if min(len(block_counts), len(feature_counts)) < 2:
    raise InputError("block_counts and feature_counts each need two different values, for a slope.")
most_blocks = block_counts[-1]
n_tokens = 1 + (max(most_blocks, short_blocks) + 1) * block_length
ROUNDING = 1e-3  # the model computes in float32; relative to the largest value vector

# %% [markdown]
# ## The model and the prompts
#
# Blocks are drawn independently from one corpus, which is the easiest case for the theory. Each
# prompt opens with one token that belongs to no block, since many heads park their attention on
# whatever comes first. Shorter prompts keep the query and the demonstrations nearest to it.

# %%
documents = load_corpus(corpus)
lm = load_model(model, device=on)
lm.require_fits(n_tokens, "The longest prompt that block_counts and block_length ask for")
config = lm.network.config
n_layers, n_heads = config.num_hidden_layers, config.num_attention_heads
if getattr(config, "sliding_window", None) and config.sliding_window < n_tokens:
    raise InputError(f"{model} attends to {config.sliding_window:,} tokens; use a shorter prompt.")
require_memory(
    8 * n_layers * n_tokens * config.hidden_size
    + 2 * feature_counts[-1] * (config.hidden_size + 64 * n_heads),
    block_counts=block_counts,
    block_length=block_length,
    feature_counts=feature_counts,
)
record.source(model, lm.revision)
record.source(corpus, corpus_hash(documents))
record.value("heads", n_layers * n_heads)
record.value("layers", n_layers)
record.value("most_blocks", most_blocks)

opening = lm.tokenizer.bos_token_id
opening = lm.encode("\n")[0] if opening is None else opening
count = max(most_blocks, short_blocks) + 2  # a spare block comes first, and the query last
texts = [
    sample_blocks(documents, lm.encode, count, block_length, generator=generator)
    for _ in range(prompts)
]


def prompt(blocks: Tensor, n_blocks: int) -> Tensor:
    return torch.cat([torch.tensor([opening]), blocks[-n_blocks - 1 :].flatten()])[None]


# %% [markdown]
# We read every head at the last token. The prompt is the independent unit throughout: a statistic
# is the median over the heads within a prompt, then averaged over the prompts.


# %%
def last_token(layers: list[Heads]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last token's q, all k and v, and its output, each `(all heads, tokens, dim)`."""
    parts = [(h.q[0, :, -1:], h.k[0], h.v[0], h.output[0, :, -1:]) for h in layers]
    q, k, v, output = (torch.cat(part).double() for part in zip(*parts, strict=True))
    return q, k, v, output


def scores_of(q: Tensor, k: Tensor) -> Tensor:
    return (absorb_scale(q) * absorb_scale(k)).sum(-1)


def longest(z: Tensor) -> Tensor:
    return z.norm(dim=-1).amax(-1)


def typical(values: Tensor) -> Estimate:
    """`values` is `(prompts, heads)`."""
    return mean(values.quantile(0.5, dim=-1))


def slopes(x: list[int], log_y: Tensor) -> Tensor:
    """Least-squares slopes on log x, from `(prompts, x, heads)` to `(prompts, heads)`."""
    centred = torch.tensor(x, dtype=log_y.dtype).log()
    centred -= centred.mean()
    return torch.einsum("x,pxh->ph", centred / centred.square().sum(), log_y)


def log(values: Tensor) -> Tensor:
    return values.clamp(min=1e-12).log()  # a head can ignore a block to the last digit


# %% [markdown]
# ## Reading and editing a prompt
#
# One pass gives the scores. Then we replace a block by the spare one, and rerun the model from that
# block on. The *full* effect is how far a head's output moves. The *local* effect gives the head
# the new block's keys and values but keeps all else, which is the case that the share bound covers.

# %%
from transformers import DynamicCache


def effects(before: list[Heads], after: list[Heads], span: slice) -> dict[str, Tensor]:
    """Movements of each head's output and their bound 2Cw, all in units of C."""
    (q, k, v, output), (_, new_k, new_v, new_output) = last_token(before), last_token(after)
    local_k, local_v = k.clone(), v.clone()
    local_k[:, span], local_v[:, span] = new_k[:, span], new_v[:, span]
    shares = [scores_of(q, keys).softmax(-1)[:, span].sum(-1) for keys in (k, local_k)]
    local = softmax_attention(q, local_k, local_v) - softmax_attention(q, k, v)
    unit = torch.maximum(longest(v), longest(local_v))
    return {
        "full": longest(new_output - output) / unit,
        "local": longest(local) / unit,
        "bound": 2 * torch.maximum(*shares),
    }


def measure(blocks: Tensor, n_blocks: int) -> dict[str, Tensor]:
    tokens, cache = prompt(blocks, n_blocks), DynamicCache()
    before = capture_heads(lm.network, tokens, cache=cache, use_cache=True)
    q, k, _, _ = last_token(before)
    found = {"scores": scores_of(q, k)}
    anywhere = int(torch.randint(n_blocks, (), generator=generator))
    for name, block in [("last", n_blocks - 1), ("random", anywhere)]:
        span = slice(1 + block * block_length, 1 + (block + 1) * block_length)
        cache.crop(span.start - cache.get_seq_length())  # earlier tokens cannot change
        rest = torch.cat([blocks[:1], tokens[:, span.stop :]], dim=1)
        after = capture_heads(lm.network, rest, cache=cache, use_cache=True)
        found |= {f"{name} {key}": value for key, value in effects(before, after, span).items()}
    return {key: value.cpu() for key, value in found.items()}


runs = [[measure(blocks, n) for n in block_counts] for blocks in texts]


def gather(key: str, function: Any = lambda value: value) -> Tensor:
    """One measurement, as `(prompts, N, heads)`."""
    return torch.stack([torch.stack([function(run[key]) for run in row]) for row in runs])


# %% [markdown]
# Two kinds of panel recur: the typical head against a size, and every head by layer.

# %%
STYLES: list[dict[str, Any]] = [
    {"color": Colour.MEASURED, "marker": "o"},
    {"color": Colour.ALTERNATIVE, "marker": "s"},
    {"color": Colour.CONTROL, "marker": "^"},
]
layer_of = torch.arange(n_layers).repeat_interleave(n_heads) + 1


def log_axis(ax: Axes) -> None:
    ax.set_yscale("log")
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=12))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_yticks([], minor=True)


def plot_typical(ax: Axes, x: list[int], log_y: Tensor, label: str, **style: Any) -> pd.DataFrame:
    """Average in logarithms, since these quantities span orders of magnitude."""
    points = []
    for e in map(typical, log_y.unbind(1)):
        centre, low, high = (math.exp(min(end, 50)) for end in (e.value, e.low, e.high))
        points.append(Estimate(centre, low, high, centre * e.standard_error, e.samples))
    plot_estimates(ax, x, points, fmt="-", label=label, **style)
    log_axis(ax)
    ax.set_xscale("log")
    ax.set_xticks(x, map(str, x))
    ax.set_xticks([], minor=True)
    return pd.DataFrame(
        [{"series": label, "at": a, **vars(e)} for a, e in zip(x, points, strict=True)]
    )


def plot_heads(ax: Axes, values: Tensor, label: str, **style: Any) -> pd.DataFrame:
    """One marker a head, with a layer's heads side by side."""
    x = layer_of + torch.linspace(-0.3, 0.3, n_heads).repeat(n_layers)
    ax.plot(x, values, linestyle="none", markersize=3.5, label=label, **style)
    ax.set_xlabel("layer")
    ax.locator_params(axis="x", integer=True)
    names = [f"layer {i // n_heads + 1} head {i % n_heads + 1}" for i in range(len(values))]
    return pd.DataFrame({"series": label, "at": names, "value": values.numpy()})


# %% [markdown]
# ## Does the normaliser grow like $N$?
#
# Adding a constant to all scores changes $D$ and nothing else, so we divide the demonstrations'
# part of $D$, without the opening token, by the query block's. That still moves the query as $N$
# grows. To hold its position, we also take the longest prompt and sum over its $N$ nearest blocks.
# The control sums over $N$ of the same blocks taken at random, so that distance plays no part.


# %%
def log_masses(scores: Tensor) -> Tensor:
    """Each demonstration's part of D over the query block's, in logarithms, the nearest first."""
    masses = scores[:, 1:].unflatten(1, (-1, block_length)).logsumexp(-1)
    return (masses[:, :-1] - masses[:, -1:]).flip(-1)


masses = torch.stack([log_masses(row[-1]["scores"]) for row in runs])
order = torch.rand(masses.shape, generator=generator).argsort(-1)
taken = torch.tensor(block_counts) - 1
growth = {
    "position held": masses.logcumsumexp(-1)[..., taken].mT,
    "prompts of each length": gather("scores", lambda s: log_masses(s).logsumexp(-1)),
    "blocks taken at random": masses.gather(-1, order).logcumsumexp(-1)[..., taken].mT,
}
held, moving, shuffled = (slopes(block_counts, values) for values in growth.values())
raw = slopes(block_counts, gather("scores", lambda s: s.logsumexp(-1)))
for name, values in {"raw": raw, "moving": moving, "held": held, "shuffled": shuffled}.items():
    record.value(f"{name}_slope", typical(values))
record.value("linear_heads", (held.mean(0) >= 0.9).sum())
record.value("flat_heads", (held.mean(0) <= 0.1).sum())
record.value("opening_share", mean(gather("scores", lambda s: s.softmax(-1)[:, 0])[:, -1].mean(-1)))
shares = masses.softmax(-1)
record.value("effective_blocks", typical(1 / shares.square().sum(-1)))
record.check(
    "Control: over blocks taken at random, the measured growth is linear or faster",
    typical(shuffled).value,
    ">=",
    0.9,
)

# %% [markdown]
# On the right, each head's slope is averaged over the prompts.

# %%
figure, (left, right) = new_figure(2)
tables = [
    plot_typical(left, block_counts, values, name, **style)
    for (name, values), style in zip(growth.items(), STYLES, strict=True)
]
linear = [tables[0]["value"][0] * n / block_counts[0] for n in block_counts]
left.plot(block_counts, linear, "--", color=Colour.BASELINE, label="slope 1")
left.set(title="The typical head", xlabel="demonstrations $N$", ylabel="their mass ÷ the query's")
figure.legend(loc="outside upper center", ncols=4)
tables.append(plot_heads(right, held.mean(0), "slope, position held", **STYLES[0]))
right.axhline(1, color=Colour.BASELINE, linestyle="--")
right.set(title="Every head", ylabel="slope, position held")
record.figure(
    "normaliser",
    figure,
    pd.concat(tables),
    alt="Left: the demonstrations' attention mass grows more slowly than a line of slope one, "
    "unless blocks are taken at random. Right: the slope of each head, by layer. Most lie below "
    "one, and many near zero.",
)

# %% [markdown]
# ## Does one block's effect fall like $1/N$?
#
# Uniform stability is about the worst block, so we follow the last one as well as a random one.

# %%
figure, (left, right) = new_figure(2)
tables, effect_slopes = [], {}
for name, style in zip(["random", "last"], STYLES, strict=False):
    log_effect = log(gather(f"{name} full"))
    effect_slopes[name] = slopes(block_counts, log_effect)
    record.value(f"{name}_slope", typical(effect_slopes[name]))
    tables.append(plot_typical(left, block_counts, log_effect, f"{name} block", **style))
    by_head = slopes(block_counts, log(gather(f"{name} full").mean(0, keepdim=True)))
    record.value(f"{name}_stable_heads", (by_head <= -0.9).sum())
    tables.append(plot_heads(right, by_head[0], f"_slope, {name} block", **style))
record.value("slope_gap", mean((effect_slopes["last"] - effect_slopes["random"]).quantile(0.5, -1)))

inverse = [tables[0]["value"][0] * block_counts[0] / n for n in block_counts]
left.plot(block_counts, inverse, "--", color=Colour.BASELINE, label="slope $-1$")
left.set(title="The typical head", xlabel="demonstrations $N$", ylabel="change of output ÷ $C$")
right.axhline(-1, color=Colour.BASELINE, linestyle="--")
right.set(title="Every head", ylabel="slope of the mean change")
figure.legend(loc="outside upper center", ncols=3)
record.figure(
    "stability",
    figure,
    pd.concat(tables),
    alt="Left: the effect of replacing a random block falls with the number of demonstrations, and "
    "that of the last block hardly does. Right: each head's two slopes, by layer. Nearly all are "
    "shallower than minus one.",
)

# %% [markdown]
# ## The share bound
#
# The local effect can never exceed $2Cw$. In the first layer nothing else changes, so there the
# local effect must equal the full one, which the model computed by itself. Deeper, the full effect
# is outside the bound's scope, and serves as the control.

# %%
full, local, bound = (
    torch.cat([gather(f"{name} {key}") for name in ("random", "last")], dim=1)
    for key in ("full", "local", "bound")
)
visible = bound > 1e-9  # below this the ratio would compare rounding errors
ratio, escapes = (local / bound)[visible], full > bound + ROUNDING
record.value("largest_ratio", ratio.max(), samples=len(ratio))
record.value("median_ratio", ratio.median())
record.value("escapes", mean(escapes[..., layer_of > min(1, n_layers - 1)].double().mean((1, 2))))
record.check("No head's local effect exceeds 2Cw", ratio.max(), "<=", 1)
record.check(
    "In the first layer the local effect is the model's own full effect",
    (full - local)[..., layer_of == 1].abs().max(),
    "<=",
    ROUNDING,
)
record.check("Control: in later layers some full effects exceed 2Cw", escapes.sum(), ">", 0)

# %% [markdown]
# The bound that needs no measured share uses $s$. The best $s$ for a prompt is half the range of
# its scores, as a common shift is free. The figure shows four prompts at the largest $N$.

# %%
half_range = gather("scores", lambda s: (s.amax(-1) - s.amin(-1)) / 2)[:, -1]
score_bound = typical(half_range)
a_priori = block_share_bound(most_blocks, score_bound.value)
record.value("score_bound", score_bound)
record.value("a_priori_share", a_priori)
record.value("measured_share", typical(gather("last bound")[:, -1] / 2))

figure, axes = new_figure(2, sharex=True, sharey=True)
points = {key: gather(f"random {key}")[:4, -1].flatten() for key in ("bound", "local", "full")}
shown = pd.DataFrame({key: values.numpy() for key, values in points.items()}).query("bound > 1e-6")
for ax, key, colour in zip(axes, ["local", "full"], [Colour.MEASURED, Colour.CONTROL], strict=True):
    ax.loglog(shown["bound"], shown[key], "o", color=colour, markersize=2.5, alpha=0.6)
    ax.plot([1e-6, 2], [1e-6, 2], color=Colour.BOUND, label="the bound")
    ax.set(title=f"The {key} effect", xlabel="$2w$, twice the block's share")
    ax.minorticks_off()
axes[0].set_ylabel("change of output ÷ $C$")
axes[0].legend(loc="upper left")
record.figure(
    "share_bound",
    figure,
    shown,
    alt="Two scatter plots of a head's change of output against twice the replaced block's share. "
    "All local effects lie below the diagonal. Many full effects lie above it, at small shares.",
)

# %% [markdown]
# ## Norms, and the features that Lemma 7 would need
#
# Subtracting the mean key from all keys, and moving a factor from the keys to the query, leave
# attention as it is and usually lower $r$. We call that *balanced*. Shrinking the
# balanced vectors to $r = 1/2$ does change attention; it is the control, where the lemma has force.

# %%
SMALL_NORM, TARGET = 0.5, 0.1  # the control's r; the error asked for, in units of C


def variants(q: Tensor, k: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    centred = k - k.mean(-2, keepdim=True)
    q_norm, k_norm = (
        longest(absorb_scale(z)).clamp(min=1e-12)[:, None, None] for z in (q, centred)
    )
    r = (q_norm * k_norm).sqrt()
    return {
        "as trained": (q, k),
        "balanced": (q * r / q_norm, centred * r / k_norm),
        "shrunk to $r = 1/2$": (q * SMALL_NORM / q_norm, centred * SMALL_NORM / k_norm),
    }


def feature_errors(q: Tensor, k: Tensor, v: Tensor, omega: Tensor) -> Tensor:
    """In units of C: a row for each M, then one for uniform attention."""
    outputs = [prf_attention(q, k, v, omega[:, :m]) for m in feature_counts]
    outputs.append(uniform_attention(q, k, v))
    return longest(torch.stack(outputs) - softmax_attention(q, k, v)) / longest(v)


norms, errors = [], []
for blocks in texts:
    for heads in capture_heads(lm.network, prompt(blocks, short_blocks)):
        q, k, v, _ = (z.float() for z in last_token([heads]))
        shape = (len(q), feature_counts[-1], q.shape[-1])
        omega = draw_directions(*shape, generator=generator, dtype=q.dtype, device=on)
        forms = variants(q, k)
        norms.append(torch.stack([longest(absorb_scale(torch.cat(z, -2))) for z in forms.values()]))
        errors.append(torch.stack([feature_errors(*z, v, omega) for z in forms.values()]))


def by_variant(found: list[Tensor]) -> Tensor:
    """From one entry a prompt and layer to `(variants, prompts, ..., all heads)`."""
    joined = [torch.cat(found[i : i + n_layers], -1) for i in range(0, len(found), n_layers)]
    return torch.stack(joined, dim=1).double().cpu()


squared_norms, errors = by_variant(norms).square(), by_variant(errors)

# %% [markdown]
# Lemma 7a promises an RMS error of $0.1\,C$ once $M \ge 900\,(e^{4r^2} - 1)$. That overflows a
# float, so we count its digits.


# %%
def digits(squared_norm: Tensor) -> Tensor:
    log_variance = 4 * squared_norm + torch.log(-torch.expm1(-4 * squared_norm))
    return (log_variance + 2 * math.log(3 / TARGET)) / math.log(10)


needed = digits(squared_norms)
for i, name in enumerate(["trained", "balanced"]):
    record.value(f"{name}_squared_norm", typical(squared_norms[i]))
    record.value(f"{name}_digits", typical(needed[i]))
record.value("fewest_digits", needed[1].quantile(0.5, dim=0).min())
record.check(
    "At r = 1/2, the M so counted makes Lemma 7a's bound the error asked for",
    abs(rms_bound(SMALL_NORM, 10 ** needed[2].mean().item()) - TARGET),
    "<=",
    1e-5,
)

figure, ax = new_figure(height=2.9)
tables = [
    plot_heads(ax, values.quantile(0.5, dim=0), name, **style)
    for name, values, style in zip(forms, squared_norms[:2], STYLES, strict=False)
]
ax.axhline(SMALL_NORM**2, color=Colour.CONTROL, linestyle=":", label="$r = 1/2$")
ax.set(yscale="log", ylabel="$r^2$, the largest squared norm")
marks = [0.25, 1, 10, 100, 1000]
counted = digits(torch.tensor(marks)).tolist()
scale = ax.secondary_yaxis("right", ylabel="$M$ that Lemma 7a needs")
scale.set_yticks(marks, [f"$10^{{{d:.0f}}}$" for d in counted])
scale.minorticks_off()
figure.legend(loc="outside upper center", ncols=3)
record.figure(
    "norms",
    figure,
    pd.concat(tables),
    alt="Each head's largest squared query or key norm, by layer, with a second axis for the "
    "number of features that Lemma 7a would need. Balancing lowers the norms, but leaves them "
    "far above one quarter.",
)

# %% [markdown]
# ## The error of random features
#
# A bound can be loose, so we also measure. Within a prompt and head, the three forms and all $M$
# share their directions.

# %%
log_errors = log(errors[:, :, :-1])
feature_slopes = [typical(slopes(feature_counts, values)) for values in log_errors]
against_uniform = errors[:, :, -2] / errors[:, :, -1].clamp(min=1e-12)
for i, name in enumerate(["trained", "balanced", "shrunk"]):
    record.value(f"{name}_feature_slope", feature_slopes[i])
    record.value(f"{name}_against_uniform", typical(against_uniform[i]))
record.value("most_features", feature_counts[-1])
small_rms = errors[2, :, :-1].square().mean((0, 2)).sqrt()
small_bounds = torch.tensor([rms_bound(SMALL_NORM, m) for m in feature_counts])
record.check("At r = 1/2, Lemma 7a bounds the RMS error", (small_rms / small_bounds).max(), "<=", 1)
record.check(
    "At r = 1/2, the error's slope in M is within 0.05 of -1/2",
    abs(feature_slopes[2].value + 0.5),
    "<=",
    0.05,
)

figure, (left, right) = new_figure(2)
relative = log_errors - log(errors[:, :, -1:])
tables = [
    plot_typical(left, feature_counts, values, name, **style)
    for name, values, style in zip(forms, relative, STYLES, strict=True)
]
left.axhline(1, color=Colour.BASELINE, linestyle="--", label="uniform attention")
left.set(title="The typical head", xlabel="random features $M$", ylabel="error ÷ uniform's error")
figure.legend(loc="outside upper center", ncols=4)
for name, values, style in zip(forms, relative[:2], STYLES, strict=False):
    tables.append(plot_heads(right, values[:, -1].mean(0).exp(), f"{name}, by head", **style))
right.axhline(1, color=Colour.BASELINE, linestyle="--")
right.set_title(f"Every head, $M = {feature_counts[-1]}$")
log_axis(right)
record.figure(
    "features",
    figure,
    pd.concat(tables),
    alt="Left: on the heads as trained, the error of random features stays near that of uniform "
    "attention as features are added; on shrunken heads it falls steadily. Right: each head's "
    "error with the most features, by layer.",
)

# %% [markdown]
# ## A perturbation, layer by layer
#
# We move every token's embedding by the same small distance, in a random direction, and follow the
# change in Lemma 9's norm: the largest over the tokens. The opening token is neither moved nor
# counted. Hooks read each layer's output, before the model's final normalisation.

# %%
stack = next(
    module
    for module in lm.network.base_model.modules()
    if isinstance(module, torch.nn.ModuleList) and len(module) == n_layers
)


def states_and_heads(tokens: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """The input and each layer's output, `(layers + 1, tokens, dim)`, and every head's output."""
    states: list[Tensor] = []

    def enter(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        states.append(inputs[0] + shift)
        return states[0], *inputs[1:]

    def leave(_: Any, __: Any, output: Any) -> None:
        states.append(output[0] if isinstance(output, tuple) else output)

    hooks = [stack[0].register_forward_pre_hook(enter)]
    hooks += [layer.register_forward_hook(leave) for layer in stack]
    try:
        outputs = torch.cat([heads.output[0] for heads in capture_heads(lm.network, tokens)])
    finally:
        for hook in hooks:
            hook.remove()
    return torch.cat(states)[:, 1:].double().cpu(), outputs[:, 1:].double().cpu()


def disturb(tokens: Tensor, direction: Tensor, size: float) -> dict[str, Tensor]:
    """Growth of a change whose length is `size` times that of the longest input token."""
    states, outputs = states_and_heads(tokens, 0 * direction)
    distance = size * longest(states[0])
    new_states, new_outputs = states_and_heads(tokens, distance.item() * direction)
    change = longest(new_states - states)
    return {
        "absolute": change / distance,
        "relative": change / longest(states) / size,
        "heads": longest(new_outputs - outputs) / longest(outputs) / size,
    }


# %% [markdown]
# The growth should not depend on the size of the change, if that is small and yet above rounding.

# %%
SIZE, disturbed = 1e-3, []
for blocks in texts:
    tokens = prompt(blocks, short_blocks)
    shape = (tokens.shape[1], config.hidden_size)
    direction = on_sphere(*shape, generator=generator, dtype=torch.float32, device=on)
    direction[0] = 0
    disturbed.append(disturb(tokens, direction, SIZE))
absolute, relative, by_head = (torch.stack([d[key] for d in disturbed]) for key in disturbed[0])
halved = disturb(tokens, direction, SIZE / 2)["absolute"]
drift = (halved / absolute[-1] - 1).abs().max()
record.check("Halving the perturbation changes its growth by under 2%", drift, "<=", 0.02)

factors = absolute[:, 1:] / absolute[:, :-1]
largest_factor = mean(factors.amax(-1))
record.value("largest_factor", largest_factor)
record.value("largest_layer", int(factors.mean(0).argmax()) + 1)
record.value("median_factor", typical(factors))
record.value("expanding_layers", (factors.mean(0) > 1).sum())
record.value("total_growth", mean(absolute[:, -1]))
record.value("relative_growth", mean(relative[:, -1]))
record.value("compounded", largest_factor.value**n_layers)

figure, (left, right) = new_figure(2)
tables = []
for name, values, style in zip(
    ["length of the change", "relative to the longest token"],
    [absolute, relative],
    STYLES,
    strict=False,
):
    points = [mean(column) for column in values.T]
    plot_estimates(left, range(n_layers + 1), points, fmt="-", label=name, **style)
    tables.append(
        pd.DataFrame([{"series": name, "at": i, **vars(e)} for i, e in enumerate(points)])
    )
left.axhline(1, color=Colour.BASELINE, linestyle="--", label="no growth")
left.set(title="The tokens", xlabel="layer", ylabel="growth since the input")
log_axis(left)
left.locator_params(axis="x", integer=True)
figure.legend(loc="outside upper center", ncols=3)
tables.append(plot_heads(right, by_head.mean(0), "relative growth, by head", **STYLES[1]))
right.axhline(1, color=Colour.BASELINE, linestyle="--")
right.set(title="Every head's output", ylabel="relative growth", ylim=(0, None))
record.figure(
    "depth",
    figure,
    pd.concat(tables),
    alt="Left: a perturbation's length grows with every layer, while its size relative to the "
    "tokens shrinks. Right: the relative change of each head's output, by layer.",
)

# %% [markdown]
# ## The table
#
# Each verdict follows from a rule. A rate holds if its whole 95% interval comes within 0.1 of the
# promised slope or does better, and fails if none of it does. Otherwise these prompts cannot tell.


# %%
def verdict(holds: bool, fails: bool) -> str:
    return "yes" if holds else "no" if fails else "cannot tell"


def rate(assumption: str, slope: Estimate, promised: float) -> tuple[str, str, str]:
    sign = math.copysign(1, promised)
    worst, best = sorted(sign * (end - promised) for end in (slope.low, slope.high))
    text = f"slope {slope.value:.2f} ({slope.low:.2f} to {slope.high:.2f})"
    return assumption, text.replace("-", "\N{MINUS SIGN}"), verdict(worst >= -0.1, best < -0.1)


balanced_digits = typical(needed[1])
ends = [block_share_bound(most_blocks, max(s, 0)) for s in (score_bound.low, score_bound.high)]
verdicts = [
    (
        "Scores are small enough to cap a block's share below 1/2 (Assumption 1)",
        f"s = {score_bound.value:.1f}, so the cap is {a_priori:.4f} at N = {most_blocks}",
        verdict(ends[1] < 0.5, ends[0] >= 0.5),
    ),
    rate("D grows like N (Assumption 2, Lemma 4)", typical(held), 1),
    rate("A random block's effect falls like 1/N", typical(effect_slopes["random"]), -1),
    rate(
        "The last block's effect falls like 1/N (Lemmas 3 and 4)",
        typical(effect_slopes["last"]),
        -1,
    ),
    (
        "A head's local effect is at most 2Cw (Lemma 3b)",
        f"at most {ratio.max():.2f} of the bound",
        verdict(bool(ratio.max() <= 1), True),
    ),
    (
        "Norms are small enough for a billion features to do (Lemma 7a)",
        f"even balanced, M has {math.ceil(balanced_digits.value)} digits",
        verdict(balanced_digits.high <= 9, balanced_digits.low > 9),
    ),
    rate("Random-feature error falls like 1/√M (Lemma 7)", feature_slopes[0], -0.5),
    (
        "No layer expands a change, so that Lemma 9 is linear in depth",
        f"one layer multiplies it by {largest_factor.value:.1f}",
        verdict(False, largest_factor.low > 1),  # a measured factor is only a lower bound
    ),
]
record.table("verdicts", pd.DataFrame(verdicts, columns=["Assumption", "Measurement", "Holds?"]))
