# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Notebook: a trained Transformer on dependent prompts
#
# We train one Transformer layer to predict Markov chains that it has never seen, and compute its
# exact risk as the prompt grows, changes process, or falls out of line with the query. We swap its
# attention for random features. Last, we certify a pretrained language model from its prompt alone.

# %% tags=["parameters"]
# Seed of every random draw.
seed: int = 0
# Where the models compute: cpu, cuda, cuda:1, ...
device: str = "cpu"
# States of a chain, K.
n_states: int = 3  # in [2, 26]
# Dirichlet concentration of each row of a random chain. Smaller rows are more predictable.
concentration: float = 0.5  # in [0.05, 100]
# Attention heads of the small model.
heads: int = 4  # in [1, 64]
# Training steps, each on new chains.
steps: int = 600  # in [1, 1e6]; quick 300
# Length of a training prompt.
train_length: int = 128  # in [2, 4096]; quick 48
# Lengths of test prompts, N.
lengths: list[int] = [4, 16, 64, 256, 1024, 4096]  # in [2, 1e6]; quick [4, 32, 1024]
# Test prompts at each point.
prompts: int = 512  # in [8, 1e5]; quick 160
# Length of the prompts whose alignment is varied.
aligned_length: int = 1024  # in [2, 1e6]
# Numbers of random features to try, M.
feature_counts: list[int] = [4, 16, 64, 256, 1024, 4096]  # in [1, 1e6]; quick [4, 64, 1024]
# The chance that a certificate may fail.
delta: float = 0.05  # in [1e-12, 0.5]
# A causal language model: its Hugging Face name, or its folder.
model: str = "distilbert/distilgpt2"
# Numbers of symbols after which the language model is scored.
lm_lengths: list[int] = [16, 32, 64, 128, 256, 512]  # in [2, 1e6]; quick [16, 256]
# Prompts for the language model.
lm_prompts: int = 24  # in [2, 1e5]; quick 5

# %%
import math
import string
from functools import partial
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor
from torch.nn.functional import one_hot

from icl_companion.errors import InputError
from icl_companion.models.loading import load_model
from icl_companion.models.trained import ChainPrior, ChainTransformer, sample_paths, train
from icl_companion.report import (
    FALSE_ALARM,
    Colour,
    Estimate,
    Record,
    choose_device,
    loglog_slope,
    mean,
    new_figure,
    plot_estimates,
    proportion,
    require_memory,
    z_threshold,
)
from icl_companion.theory.attention import (
    Attention,
    absorb_scale,
    softmax_attention,
    uniform_attention,
)
from icl_companion.theory.bounds import markov_certificate
from icl_companion.theory.features import draw_directions
from icl_companion.theory.kernels import prf_attention
from icl_companion.theory.paths import counts
from icl_companion.theory.processes import HiddenTopics, LinearDrift, MarkovChain, PolyaUrn
from icl_companion.theory.simulation import batch_sizes

record = Record()
generator = torch.Generator().manual_seed(seed)
on = choose_device(device)
lengths, feature_counts, lm_lengths = (
    sorted(set(values)) for values in (lengths, feature_counts, lm_lengths)
)
if len(feature_counts) < 2:
    raise InputError("feature_counts needs two different values or more, to fit a slope.")
longest = max(*lengths, aligned_length, train_length)
require_memory(
    (prompts * (n_states + 4) + 4 * heads) * n_states * longest
    + heads * (prompts * n_states + 1000) * feature_counts[-1],
    prompts=prompts,
    lengths=lengths,
    aligned_length=aligned_length,
    feature_counts=feature_counts,
    n_states=n_states,
    heads=heads,
)
lm = load_model(model, device=on)
lm.require_fits(lm_lengths[-1], "The largest of lm_lengths")
record.source(model, lm.revision)

# %% [markdown]
# ## Training
#
# Every training prompt comes from a new random chain, so there is no one chain to memorise. The
# model sees the states only, never the transition matrix.

# %%
prior = ChainPrior(n_states, concentration)
untrained = ChainTransformer.random(n_states, heads=heads, generator=generator, device=on)
trained, history = train(untrained, prior, steps=steps, length=train_length, generator=generator)
record.value("weights", sum(weight.numel() for weight in vars(trained.layer).values()))

# %% [markdown]
# ## Exact risk
#
# We know the law of the next state, so a prompt's risk is a sum of $K$ terms and no next state is
# drawn. *Excess log loss* is the risk under log loss, less that of the true law. The *error* is the
# risk under 0/1 loss, when a predictor guesses its likeliest state.


# %%
def predict(
    states: Tensor, network: ChainTransformer = trained, attention: Attention = softmax_attention
) -> Tensor:
    """Log probabilities of the state after each prompt."""
    batches = states.split(batch_sizes(states.shape[-1], len(states)))
    logits = torch.cat([network(batch, attention=attention, last_only=True) for batch in batches])
    return logits[:, 0].cpu().double().log_softmax(-1)


def excess(log_prediction: Tensor, law: Tensor) -> Tensor:
    return (torch.xlogy(law, law) - law * log_prediction).sum(-1)


def losses(prediction: Tensor) -> Tensor:
    """The 0/1 loss of one prediction, on each state that might come next."""
    return 1 - one_hot(prediction.argmax(-1), n_states).double()


def next_law(chains: Tensor, states: Tensor) -> Tensor:
    return chains[torch.arange(len(states)), states[:, -1]]


def usual_law(chains: Tensor, n_blocks: int) -> Tensor:
    """The law of the state after N, for one who knows the chain and does not read the prompt."""
    return torch.linalg.matrix_power(chains, n_blocks).mean(1)


def random_chains(n_blocks: int, count: int = prompts) -> tuple[Tensor, Tensor, Tensor]:
    """Prompts, each from a new chain, with the next state's law given the prompt and without it."""
    chains = prior.transitions(count, generator=generator)
    states = sample_paths(chains.unsqueeze(1), n_blocks, generator=generator)
    return states, next_law(chains, states), usual_law(chains, n_blocks)


# %% [markdown]
# All figures are drawn from a table with one row a prompt, as means with 95% intervals.

# %%
STYLES: dict[str, dict[str, Any]] = {
    "Transformer": {"fmt": "o-"},
    "language model": {"fmt": "o-"},
    "random features": {"fmt": "o-"},
    "Bayes": {"fmt": "x--", "color": Colour.INK},
    "true law": {"fmt": ":", "color": Colour.INK},
    "softmax": {"fmt": "--", "color": Colour.INK},
    "unigram": {"fmt": "s--", "color": Colour.BASELINE},
    "uniform attention": {"fmt": "--", "color": Colour.BASELINE},
    "best constant": {"fmt": "--", "color": Colour.BASELINE},
    "untrained": {"fmt": "v:", "color": Colour.CONTROL},
    "certificate": {"fmt": "^-", "color": Colour.BOUND},
    "certificate, unproved": {"fmt": "v-", "color": Colour.CONTROL},
}


def rows(at: Any, series: dict[str, Tensor]) -> pd.DataFrame:
    return pd.DataFrame({"at": at, **{name: values.numpy() for name, values in series.items()}})


def draw(ax: Axes, table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Plot these columns against `at`, and return the plotted numbers."""
    groups, plotted = table.groupby("at"), []
    for name in names:
        points = {at: mean(group[name]) for at, group in groups}
        plot_estimates(ax, list(points), list(points.values()), label=name, **STYLES[name])
        plotted += [{"series": name, "at": at, **vars(e)} for at, e in points.items()]
    return pd.DataFrame(plotted).drop(columns="standard_error").round(5)


def check_positive(claim: str, difference: Any) -> None:
    """A paired difference must be positive beyond its sampling error."""
    estimate = mean(difference)
    record.check(claim, estimate.value, ">=", z_threshold() * estimate.standard_error)


# %% [markdown]
# ## Does it learn in context?
#
# The unigram predictor counts states and ignores their order. The Bayes predictor counts what
# followed the last state, and no predictor has a lower mean log loss on these chains.


# %%
def compare(n_blocks: int, count: int) -> pd.DataFrame:
    states, law, _ = random_chains(n_blocks, count)
    unigram = (counts(states, n_states) + concentration) / (n_blocks + n_states * concentration)
    predictions = {
        "untrained": predict(states, untrained),
        "unigram": unigram.log(),
        "Transformer": predict(states),
        "Bayes": prior.posterior_mean(states).log(),
    }
    return rows(n_blocks, {name: excess(p, law) for name, p in predictions.items()})


by_length = pd.concat([compare(n, prompts) for n in lengths])
stride = math.ceil(steps / 50)
curve = pd.Series(history).groupby(lambda step: step // stride * stride).mean()

figure, (left, ax) = new_figure(2, width_ratios=[2, 3])
left.plot(curve)
left.set(title="In training", xlabel="step", ylabel="log loss (nats)")
plotted = draw(ax, by_length, ["untrained", "unigram", "Transformer", "Bayes"])
ax.axvline(train_length, color=Colour.BASELINE, linewidth=0.8)
ax.annotate(" training length", (train_length, 0.03), xycoords=("data", "axes fraction"), size=9)
ax.set(xscale="log", yscale="log", xlabel="demonstrations $N$", ylabel="excess log loss (nats)")
ax.set_title("On new chains")
ax.minorticks_off()
figure.legend(loc="outside upper center", ncols=4)
training = pd.DataFrame({"series": "training loss", "at": curve.index, "value": curve.round(5)})
record.figure(
    "learning",
    figure,
    pd.concat([plotted, training]),
    alt="Left: the training loss drops at once, with no plateau. Right: against prompt length, the "
    "trained Transformer's excess log loss falls with the Bayes predictor's, and levels off well "
    "beyond its training length. The unigram predictor and the untrained model stay high.",
)

# %% [markdown]
# At the training length we ask for nine tenths of the way from the unigram predictor to Bayes.
# Beating Bayes would show that the answer had leaked into the prompt.

# %%
final = compare(train_length, 16 * prompts)
for name in ("unigram", "Transformer", "Bayes"):
    record.value(f"excess_{name.lower()}", mean(final[name]))
gain, regret = final["unigram"] - final["Transformer"], mean(final["Transformer"] - final["Bayes"])
closed = gain.mean() / (final["unigram"] - final["Bayes"]).mean()
record.value("regret", regret)
record.value("gap_closed", closed, samples=len(final))
at_longest = by_length[by_length["at"] == lengths[-1]]
for name in ("Transformer", "Bayes"):
    record.value(f"longest_{name.lower()}", mean(at_longest[name]))
record.value("longest", lengths[-1])

check_positive("The Transformer beats the unigram predictor", gain)
record.check("It closes nine tenths of the gap from unigram to Bayes", closed, ">=", 0.9)
record.check("It does not beat Bayes", regret.value, ">=", -z_threshold() * regret.standard_error)
check_positive(
    "Untrained, it loses to the unigram predictor", final["untrained"] - final["unigram"]
)

# %% [markdown]
# ## The certificate, process by process
#
# The certificate takes the prompt and *one* prediction: the one made after the whole prompt. The
# best constant is the best guess for one who knows the process but does not read the prompt.


# %%
def certify(
    at: Any, states: Tensor, law: Tensor, usual: Tensor, prediction: Tensor
) -> pd.DataFrame:
    loss = losses(prediction)
    series = {
        "Transformer": (law * loss).sum(-1),
        "certificate": markov_certificate(states, loss, delta),
        "best constant": (law * losses(usual)).sum(-1),
        "true law": 1 - law.amax(-1),
    }
    return rows(at, series).assign(failed=lambda t: t["Transformer"] > t["certificate"])


def allowed_failures(trials: int) -> int:
    """More failures than this refute a failure rate of at most delta."""
    return int(stats.binom.isf(FALSE_ALARM, trials, delta))


# %% [markdown]
# The first three processes are homogeneous chains, as the certificate requires. The others are not,
# and the model was not trained for them.

# %%
identity = torch.eye(n_states, dtype=torch.float64)
uniform = identity.mean(0)


def mostly(matrix: Tensor, chance: float) -> Tensor:
    """The marked state of each row has this chance, and the others share the rest."""
    return chance * matrix + (1 - chance) * (1 - matrix) / (n_states - 1)


cycle = MarkovChain(mostly(identity.roll(1, dims=1), 0.9), uniform)
chain_names = ["Random chains", "Sticky chain", "Noisy cycle"]
processes = {
    "Sticky chain": MarkovChain.sticky(uniform, 0.7),
    "Noisy cycle": cycle,
    "Pólya urn": PolyaUrn(n_states * uniform),
    "Hidden topics": HiddenTopics(MarkovChain.sticky(uniform, 0.95), mostly(identity, 0.8), 1),
    "Drift": LinearDrift(*mostly(identity, 0.9)[:2]),
}

RECENT = 16  # to see what the older demonstrations add, we also predict from this many alone

parts = []
for n in lengths:
    samples = {"Random chains": random_chains(n)}
    for name, process in processes.items():
        states = process.sample(n, prompts, generator=generator)
        batches = states.split(batch_sizes(n, prompts))
        law = torch.cat([process.laws(batch)[:, -1].clone() for batch in batches])
        samples[name] = states, law, law.mean(0)
    for name, (states, law, usual) in samples.items():
        recent = (law * losses(predict(states[:, -RECENT:]))).sum(-1).numpy()
        table = certify(n, states, law, usual, predict(states))
        parts.append(table.assign(process=name, gain=recent - table["Transformer"]))
by_process = pd.concat(parts)

# %% [markdown]
# The theorem promises a failure rate of at most $\delta$ at each length, on each chain.

# %%
on_chains = by_process[by_process["process"].isin(chain_names)]
record.value("chain_failures", on_chains["failed"].sum(), samples=len(on_chains))
record.check(
    "On every chain and at every length, the certificate fails no more often than δ allows",
    on_chains.groupby(["process", "at"])["failed"].sum().max(),
    "<=",
    allowed_failures(prompts),
)
at_longest = by_process[by_process["at"] == lengths[-1]].groupby("process", sort=False)
summary = at_longest[["Transformer", "certificate", "best constant", "true law", "failed"]].mean()
names = {"Transformer": "error", "failed": "share of certificates that fail"}
record.table("at_longest", summary.round(3).rename(columns=names).reset_index())
record.value("recent", RECENT)
for name, key in {"Random chains": "chain", "Hidden topics": "topic", "Drift": "drift"}.items():
    record.value(f"{key}_gain", mean(at_longest.get_group(name)["gain"]))
record.value("topic_failures", proportion(at_longest["failed"].sum()["Hidden topics"], prompts))
on_cycle = at_longest.get_group("Noisy cycle")
check_positive(
    "On the longest cycles it certifies a lower error than the best constant's",
    on_cycle["best constant"] - on_cycle["certificate"],
)

figure, axes = new_figure(3, 2, height=4.8, sharex=True, sharey=True)
plotted, handles = [], {}
for ax, (name, table) in zip(axes.flat, by_process.groupby("process", sort=False), strict=True):
    label = "certificate" if name in chain_names else "certificate, unproved"
    shown = [label, "best constant", "Transformer", "true law"]
    plotted.append(draw(ax, table.rename(columns={"certificate": label}), shown).assign(panel=name))
    ax.set(title=name, xscale="log", ylim=(0, 1.04), yticks=[0, 0.5, 1])
    ax.minorticks_off()
    handles |= {handle.get_label(): handle for handle in ax.containers}
figure.supxlabel("demonstrations $N$", size=10)
figure.supylabel("exact error", size=10)
figure.legend(
    handles=[handles[key] for key in sorted(handles)], loc="outside upper center", ncols=5
)
record.figure(
    "processes",
    figure,
    pd.concat(plotted),
    alt="Six panels of error against prompt length. On the three chains the Transformer's error "
    "falls to that of the true law, and the certificate descends towards it from above. With "
    "hidden topics or drift the error stays above that of the true law.",
)

# %% [markdown]
# ## Alignment
#
# Within one chain, a demonstration is aligned with the query if it leaves the state that the query
# leaves. We keep the exits of state 0 fixed and vary how often the chain enters it. Each path is
# cut at its last visit to state 0, so every prompt asks the same question. We then rename the
# states at random, lest a predictor gain by breaking ties towards one of them.

# %%
exits = mostly(identity, 0.6)[1]
start, parts = generator.get_state(), []
for entry in (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1):
    generator.set_state(start)
    transition = torch.cat([exits[None], mostly(identity, entry)[0].expand(n_states - 1, -1)])
    paths = MarkovChain(transition, identity[0]).sample(
        aligned_length, prompts // 2, generator=generator
    )
    renamings = torch.rand(len(paths), n_states, generator=generator).argsort(-1)
    ends = [int((path == 0).nonzero().max()) + 1 for path in paths]
    cut = [new[path[None, :end]] for new, path, end in zip(renamings, paths, ends, strict=True)]
    law = exits[renamings.argsort(-1)]
    loss, bayes = (losses(torch.cat(list(map(f, cut)))) for f in (predict, prior.posterior_mean))
    pairs = zip(cut, loss, strict=True)
    series = {
        "certificate": torch.cat([markov_certificate(*pair, delta) for pair in pairs]),
        "Transformer": (law * loss).sum(-1),
        "Bayes": (law * bayes).sum(-1),
        "true law": 1 - law.amax(-1),
    }
    parts.append(rows(((paths == 0).sum(-1) - 1).double().mean().item(), series))
by_count, (few, *_, many) = pd.concat(parts), parts

# %% [markdown]
# The certificate's proof covers all lengths at once, so it survives the cut.

# %%
for name, table in {"few": few, "many": many}.items():
    record.value(f"{name}_aligned", table["at"].mean())
    record.value(f"{name}_error", table["Transformer"].mean())
    record.value(f"{name}_certificate", table["certificate"].mean())
record.value("count_gain", mean(few["Transformer"] - many["Transformer"]))
record.check(
    "However few demonstrations are aligned, it fails no more often than δ allows",
    max((table["Transformer"] > table["certificate"]).sum() for table in parts),
    "<=",
    allowed_failures(len(few)),
)

figure, ax = new_figure(height=3.0)
plotted = draw(ax, by_count, list(series))
ax.set(xscale="log", xlabel="mean number of aligned demonstrations, $m$", ylabel="exact error")
ax.set_ylim(0, 1.04)
ax.minorticks_off()
figure.legend(loc="outside upper center", ncols=4)
record.figure(
    "aligned_count",
    figure,
    plotted,
    alt="As the number of aligned demonstrations grows, the Transformer's error falls to that of "
    "the true law, and the certificate descends towards it from above.",
)

# %% [markdown]
# Now we break homogeneity. The prompt starts on one random chain and ends on another, which the
# query follows. Each share reuses the same two chains and the same random numbers.

# %%
other, own = (prior.transitions(prompts, generator=generator) for _ in range(2))
start, parts = generator.get_state(), []
for share in (0, 0.125, 0.25, 0.5, 0.75, 1):
    generator.set_state(start)
    early = torch.arange(aligned_length - 1) < round((1 - share) * (aligned_length - 1))
    schedule = torch.where(early[:, None, None], other.unsqueeze(1), own.unsqueeze(1))
    states = sample_paths(schedule, aligned_length, generator=generator)
    law, usual = next_law(own, states), usual_law(own, aligned_length)
    parts.append(certify(share, states, law, usual, predict(states)))
by_share, (none, *_, full) = pd.concat(parts), parts

cost = none["Transformer"] - full["Transformer"]
record.value("misaligned_error", mean(none["Transformer"]))
record.value("aligned_error", mean(full["Transformer"]))
record.value("misalignment_cost", mean(cost))
record.value("misaligned_certificate", mean(none["certificate"]))
record.value("misaligned_failures", proportion(none["failed"].sum(), prompts))
check_positive("Demonstrations from the query's own chain lower the error", cost)
record.check(
    "With demonstrations from another chain, the certificate fails more often than δ allows",
    none["failed"].sum(),
    ">",
    allowed_failures(prompts),
)

# %% [markdown]
# Only the right-hand end of each panel meets the theorem's assumption.

# %%
figure, (left, right) = new_figure(2)
renamed = by_share.rename(columns={"certificate": "certificate, unproved"})
plotted = draw(left, renamed, ["certificate, unproved", "best constant", "Transformer", "true law"])
left.set(title="Error", ylabel="exact error", ylim=(0, 1))
figure.legend(loc="outside upper center", ncols=4)
rates = {at: proportion(t["failed"].sum(), prompts) for at, t in by_share.groupby("at")}
plot_estimates(right, list(rates), list(rates.values()), **STYLES["certificate, unproved"])
right.axhline(delta, color=Colour.INK, linestyle=":")
right.annotate(r"$\delta$", (0, delta), va="bottom")
right.set(title="Certificates that fail", ylabel="share of prompts", ylim=(-0.02, 1))
figure.supxlabel("share of demonstrations from the query's chain", size=10)
failures = pd.DataFrame([{"series": "failed", "at": at, **vars(e)} for at, e in rates.items()])
record.figure(
    "aligned_share",
    figure,
    pd.concat([plotted, failures[plotted.columns]]),
    alt="Left: the error falls as more of the prompt comes from the query's chain, and starts "
    "above the certificate. Right: the share of failed certificates falls from over half to zero.",
)

# %% [markdown]
# ## Random features in place of softmax
#
# The weights stay as trained. Every prompt and head gets its own directions, and every $M$ sees the
# same prompts. We record the risk, and how far the prediction moves in total variation.

# %%
states, law, _ = random_chains(train_length)
exact, blind = predict(states), predict(states, attention=uniform_attention)


def with_features(batch: Tensor, n_features: int) -> Tensor:
    shape = (len(batch), heads, n_features, trained.layer.w_k.shape[1])
    omega = draw_directions(*shape, generator=generator, dtype=torch.float32, device=on)
    return predict(batch, attention=partial(prf_attention, omega=omega))


risks, moves = [], []
for n_features in feature_counts:
    batches = states.split(max(1, 4096 // n_features))
    swapped = torch.cat([with_features(batch, n_features) for batch in batches])
    ways = {"uniform attention": blind, "random features": swapped, "softmax": exact}
    risks.append(rows(n_features, {name: excess(p, law) for name, p in ways.items()}))
    moved = {name: (p.exp() - exact.exp()).abs().sum(-1) / 2 for name, p in ways.items()}
    moves.append(rows(n_features, moved))

# %% [markdown]
# The prompts are shared between the points, so the slope's interval comes from their scatter.

# %%
q, k, _ = trained.layer.project(trained.tokens(states))
record.value(
    "squared_norm", absorb_scale(torch.cat([q[..., -1:, :], k], -2)).square().sum(-1).max()
)
distances: list[Estimate] = [mean(table["random features"]) for table in moves]
record.value("feature_slope", loglog_slope(feature_counts, [d.value for d in distances]))
record.value("fewest_features", feature_counts[0])
record.value("most_features", feature_counts[-1])
for name, table, column in [
    ("fewest_cost", risks[0], "random features"),
    ("most_cost", risks[-1], "random features"),
    ("uniform_cost", risks[-1], "uniform attention"),
]:
    record.value(name, mean(table[column] - table["softmax"]))
check_positive(
    "More features bring the prediction closer to softmax's",
    moves[0]["random features"] - moves[-1]["random features"],
)
check_positive(
    "With the most features the model beats its own weights under uniform attention",
    risks[-1]["uniform attention"] - risks[-1]["random features"],
)

figure, (left, right) = new_figure(2, sharex=True)
plotted = [draw(left, pd.concat(risks), list(ways)).assign(panel="risk")]
figure.legend(loc="outside upper center", ncols=3)
plotted.append(draw(right, pd.concat(moves), list(ways)[:2]).assign(panel="distance"))
guide = [distances[0].value * math.sqrt(feature_counts[0] / m) for m in feature_counts]
right.legend(handles=right.plot(feature_counts, guide, ":", color=Colour.INK, label="slope $-1/2$"))
left.set(title="Risk", ylabel="excess log loss (nats)", xscale="log", ylim=(0, None))
right.set(title="Distance from softmax's prediction", ylabel="total variation", yscale="log")
right.yaxis.set_minor_formatter("")
right.set_xticks([], minor=True)
figure.supxlabel("random features $M$", size=10)
record.figure(
    "features",
    figure,
    pd.concat(plotted),
    alt="Left: with more random features the risk falls from near that of uniform attention "
    "towards that of softmax. Right: the distance between the predictions falls more slowly than a "
    "line of slope minus one half.",
)

# %% [markdown]
# ## A pretrained language model
#
# We write the noisy cycle in capital letters, drawn afresh for each prompt so that the alphabet's
# order is no help. The model guesses whichever of the prompt's $K$ letters has the largest logit.
# It is causal, so one pass gives its prediction at every length.

# %%
letters = torch.tensor([lm.encode(f" {letter}")[-1] for letter in string.ascii_uppercase])
if len(letters.unique()) < len(letters):
    raise InputError(f"The tokenizer of {model} does not tell the capital letters apart.")
states = cycle.sample(lm_lengths[-1], lm_prompts, generator=generator)
scored, logits = torch.tensor(lm_lengths, device=on) - 1, []
for path in states:
    symbols = letters[torch.randperm(len(letters), generator=generator)[:n_states]]
    output = lm.network(symbols[path][None].to(on), logits_to_keep=scored, use_cache=False)
    logits.append(output.logits[0].cpu()[:, symbols])

laws, parts = cycle.laws(states), []
for n, prediction in zip(lm_lengths, torch.stack(logits, dim=1), strict=True):
    parts.append(certify(n, states[:, :n], laws[:, n], uniform, prediction))
reading = pd.concat(parts).rename(columns={"Transformer": "language model"})
reading["best constant"] = 1 - 1 / n_states  # exactly, as the cycle's states are equally common

# %% [markdown]
# A wrong guess rightly earns a certificate near 1, so we hold the *median* to half of $L_{\max}$.

# %%
last = reading[reading["at"] == lm_lengths[-1]]
record.value("lm_longest", lm_lengths[-1])
record.value("lm_error", last["language model"].mean(), samples=lm_prompts)
record.value("lm_certificate", mean(last["certificate"]))
record.value("lm_median", last["certificate"].median())
record.value("lm_constant", last["best constant"].mean())
record.value("lm_right", (last["language model"] <= last["true law"] + 1e-12).sum())
record.value("lm_failures", reading["failed"].sum(), samples=len(reading))
record.check(
    "The language model's certificate fails no more often than δ allows",
    reading.groupby("at")["failed"].sum().max(),
    "<=",
    allowed_failures(lm_prompts),
)
record.check("Its median is at most half the largest loss", last["certificate"].median(), "<=", 0.5)

figure, ax = new_figure(height=3.0)
plotted = draw(ax, reading, ["certificate", "best constant", "language model", "true law"])
ax.set(xscale="log", xlabel="symbols read, $N$", ylabel="exact error", ylim=(0, 1.04))
ax.set_xticks(lm_lengths, map(str, lm_lengths))
ax.minorticks_off()
figure.legend(loc="outside upper center", ncols=4)
record.figure(
    "language_model",
    figure,
    plotted,
    alt="The language model's error is near that of the true law. Its certificate falls with the "
    "number of symbols read, and passes below the error of the best constant guess.",
)
