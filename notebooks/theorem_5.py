# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Notebook: five bounds beside the exact risk
#
# One softmax layer reads prompts from six processes. Their conditional laws are known, so its risk
# on the query is exact. We set Eq. 9 and four bounds from observed losses beside that risk, count
# how often each bound holds, and then break each of them on purpose.

# %% tags=["parameters"]
# Seed of every random draw.
seed: int = 0
# Where to compute: cpu, cuda, cuda:1, ...
device: str = "cpu"
# Numbers of demonstrations to try, N. At least two must be 100 or more.
sizes: list[int] = [10, 100, 1000, 10000, 100000]  # in [1, 1e7]
# Prompts in a setting up to N of 10,000.
trials: int = 1000  # in [2, 1e6]; quick 40
# Prompts in a setting beyond that.
long_trials: int = 100  # in [2, 1e6]; quick 10
# The chance that a bound may fail.
delta: float = 0.05  # in [1e-12, 0.999]
# The chance that the Markov chain repeats its last block, lambda. Also that of the hidden topic.
stickiness: float = 0.3  # in [0, 0.99]
# The layer's score is plus this between equal inputs, and minus this otherwise, s.
score_bound: float = 1.0  # in [0.01, 20]
# Values of N for the feedback process.
feedback_sizes: list[int] = [100, 500, 2000, 8000, 32000]  # in [1, 1e7]; quick [100, 12000]
# The dimension of the feedback process, where it is held fixed.
fixed_dim: int = 16  # in [1, 1e6]
# Demonstrations in the two small controls.
control_blocks: int = 200  # in [2, 1e6]
# How far the deviation's fitted slope may lie from -1/2.
slope_tolerance: float = 0.05  # in [0, 1]; quick 0.25

# %%
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from icl_companion.errors import InputError
from icl_companion.report import (
    FALSE_ALARM,
    Colour,
    Estimate,
    Record,
    choose_device,
    loglog_slope,
    new_figure,
    plot_estimates,
    proportion,
    require_memory,
)
from icl_companion.theory.bounds import (
    finite_alphabet_bound,
    markov_certificate,
    prequential_bound,
    prequential_terms,
    printed_allowance,
    stability_bound,
)
from icl_companion.theory.discrepancy import law_shift, observed_loss, risks
from icl_companion.theory.feedback import feedback_gap
from icl_companion.theory.paths import counts, running_counts
from icl_companion.theory.processes import IID, ChangePoint, LinearDrift, MarkovChain, Process
from icl_companion.theory.reference import (
    N_KINDS,
    best_constant_risk,
    layer_losses,
    reference_processes,
    squared_loss_discrepancy,
)
from icl_companion.theory.simulation import average
from icl_companion.theory.stability import loss_stability

record = Record()
generator = torch.Generator().manual_seed(seed)
on = choose_device(device)
sizes, feedback_sizes = sorted(set(sizes)), sorted(set(feedback_sizes))
long_sizes = [n for n in sizes if n >= 100]
if len(long_sizes) < 2:
    raise InputError(f"sizes needs two values of 100 or more to fit a slope, not {sizes}.")
require_memory(
    40 * max(*sizes, *feedback_sizes) + 4 * fixed_dim * min(trials, 2**18 / feedback_sizes[0]),
    sizes=sizes,
    feedback_sizes=feedback_sizes,
    fixed_dim=fixed_dim,
)

# %% [markdown]
# ## Which bound applies to which process
#
# The prequential and finite-alphabet bounds hold for every process, so a process of your own, added
# to `processes`, gets those two. The stability bound needs a Markov chain and its contraction,
# which is 0 for independent blocks. The data-only bound needs a homogeneous chain.
# Give your process a `sample` method of its own, or keep `sizes` short: the default is slow.

# %%
processes = reference_processes(stickiness, on)
BOUNDS = ["stability", "prequential", "finite alphabet", "data only"]


def applicable(process: Process) -> list[str]:
    conditions = {
        "stability": isinstance(process, MarkovChain | IID | LinearDrift | ChangePoint),
        "data only": isinstance(process, MarkovChain | IID),
    }
    return [bound for bound in BOUNDS if conditions.get(bound, True)]


# %% [markdown]
# ## Everything about one batch of prompts
#
# `running` holds the losses of $f_0, \dots, f_N$ on each kind of block, and `risk` holds
# $\mathcal R_1(f_N), \dots, \mathcal R_{N+1}(f_N)$. We compute every bound on every process, and
# keep those outside their conditions as controls.


# %%
def evaluate(process: Process, states: Tensor) -> dict[str, Tensor]:
    n, laws = states.shape[-1], process.laws(states)
    running = layer_losses(running_counts(states, N_KINDS), score_bound)
    losses = running[:, -1]
    risk, emp = risks(laws, losses), observed_loss(states, losses)
    disc, constant = squared_loss_discrepancy(law_shift(laws)), best_constant_risk(laws[:, -1])
    beta = loss_stability(n, score_bound, lipschitz=1.0, value_bound=1.0)
    contraction = process.contraction if isinstance(process, MarkovChain) else 0.0

    first_term, query_risk = risk[:, 1:].mean(-1), risk[:, -1]
    bounds = {
        "Eq. 9": first_term + disc + printed_allowance(n, beta, delta),
        "Eq. 9 with 1/N": first_term + disc + 1 / n,
        "stability": stability_bound(emp, disc, n, beta, contraction, delta),
        "prequential": prequential_bound(states, running, disc, delta),
        "finite alphabet": finite_alphabet_bound(emp, disc, n, N_KINDS, delta),
        "data only": markov_certificate(states, losses, delta),
        "no disc": finite_alphabet_bound(emp, 0.0, n, N_KINDS, delta),
    }
    return {
        **{"risk": query_risk, "best constant": constant, "emp": emp, "disc": disc},
        **{"first term": first_term, "squared deviation": (risk[:, :-1].mean(-1) - emp) ** 2},
        **bounds,
        **{f"{name} holds": query_risk <= bound for name, bound in bounds.items()},
        **{f"{name} beats 1": bounds[name] < 1 for name in BOUNDS},
        **{f"{name} beats constant": bounds[name] < constant for name in BOUNDS},
    }


# %% [markdown]
# `average` draws prompts in batches and keeps only running sums, so more trials take no more
# memory. This cell does nearly all of the notebook's work.


# %%
def measure(
    statistics: Callable[[Tensor], dict[str, Tensor]], process: Process, n: int
) -> dict[str, Estimate]:
    """Means with Student's intervals, and coverage with exact binomial ones."""
    prompts = trials if n <= 10_000 else long_trials
    found = average(lambda z: statistics(z.to(on)), process, n, prompts, generator=generator)
    t = stats.t.ppf(0.975, prompts - 1)
    return {
        name: binomial(round(m * prompts), prompts)
        if name.endswith("holds")
        else Estimate(m, m - t * se, m + t * se, se, prompts)
        for name, (m, se) in found.items()
    }


binomial = cache(proportion)
results = {
    (name, n): measure(partial(evaluate, process), process, n)
    for name, process in processes.items()
    for n in sizes
}


def curve(process: str, quantity: str) -> list[Estimate]:
    return [results[process, n][quantity] for n in sizes]


def tabulate(pairs: list[tuple[str, str]]) -> pd.DataFrame:
    rows = [
        (process, quantity, n, e.value, e.low, e.high, e.samples)
        for process, quantity in pairs
        for n, e in zip(sizes, curve(process, quantity), strict=True)
    ]
    columns = ["process", "quantity", "N", "mean", "low", "high", "prompts"]
    return pd.DataFrame(rows, columns=columns).round(6)


# %% [markdown]
# ## Eq. 9, term by term
#
# As printed, the inequality holds for every prompt, even with $\beta$ dropped and its last term cut
# to $1/N$. So the check below tests our risks and our discrepancy against each other. It is no
# evidence about generalisation.

# %%
rows: list[tuple[Any, ...]] = []
for n in sizes:
    found = {name: e.value for name, e in results["Markov chain", n].items()}
    beta, last = loss_stability(n, score_bound, 1.0, 1.0), printed_allowance(n, 0.0, delta)
    terms = found["first term"], beta, found["disc"], last, found["Eq. 9"]
    rows.append((n, *terms, found["risk"], found["best constant"]))
columns = ["N", "first term", "β", "disc", "last term", "sum", "risk", "best constant"]
record.table("printed", pd.DataFrame(rows, columns=columns))
always = min(found["Eq. 9 with 1/N holds"].value for found in results.values())
record.check("Eq. 9 holds for every prompt, even with 1/N for its last terms", always, ">=", 1)

# %% [markdown]
# ## Each bound beside the risk

# %%
styles: dict[str, dict[str, Any]] = {
    "stability": {"color": Colour.BOUND, "fmt": "^-"},
    "prequential": {"color": Colour.ALTERNATIVE, "fmt": "s-", "mfc": "none"},
    "finite alphabet": {"color": Colour.SECONDARY, "fmt": "D-", "ms": 3},
    "data only": {"color": Colour.MEASURED, "fmt": "v-"},
    "risk": {"color": Colour.INK, "fmt": "o-", "ms": 3},
    "best constant": {"color": Colour.BASELINE, "fmt": "--"},
}
n_rows = math.ceil(len(processes) / 3)
figure, axes = new_figure(3, n_rows, height=2.7 * n_rows, sharex=True, sharey=True)
drawn = []
for ax, (name, process) in zip(axes.flat, processes.items(), strict=False):
    for quantity in [*applicable(process), "risk", "best constant"]:
        style = {"label": quantity, "capsize": 0, "lw": 1.2, **styles[quantity]}
        plot_estimates(ax, sizes, curve(name, quantity), **style)
        drawn.append((name, quantity))
    ax.axhline(1, color=Colour.INK, linestyle=":", linewidth=1, label=r"$L_{\max}$")
    ax.set(title=name, xscale="log", yscale="log", ylim=(0.06, 4))
    ax.set_yticks([0.1, 0.25, 0.5, 1, 2, 4], ["0.1", "0.25", "0.5", "1", "2", "4"])
    ax.minorticks_off()
figure.supxlabel("demonstrations $N$", fontsize=10)
figure.supylabel("risk on the query, and bounds on it", fontsize=10)
figure.legend(*axes.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
record.figure(
    "bounds",
    figure,
    tabulate(drawn),
    alt="Six panels, one a process, show the bounds falling as the prompt grows, always above the "
    "exact risk. For i.i.d. blocks and the urn they approach the risk. For the other processes the "
    "bounds with a discrepancy level off near or above the best constant. On the Markov chain the "
    "data-only bound keeps falling.",
)

# %% [markdown]
# When does a bound say something? We find the first $N$ at which, for most prompts, it is below
# $L_{\max}$, and the first at which it is below the risk of the best constant prediction.


# %%
def first_size(process: str, event: str) -> float:
    reached = (n for n, e in zip(sizes, curve(process, event), strict=True) if e.value > 0.5)
    return next(reached, math.inf)


for event, table, claim in [
    ("beats 1", "below_loss_max", "Each bound is below the largest loss in some setting"),
    ("beats constant", "below_constant", "Each bound beats the best constant in some setting"),
]:
    first = pd.DataFrame(
        {bound: first_size(name, f"{bound} {event}") for bound in applicable(process)}
        for name, process in processes.items()
    )[BOUNDS]
    shown = first.map("{:,.0f}".format).replace({"inf": "not found", "nan": "does not apply"})
    shown.insert(0, "process", list(processes))
    record.table(table, shown)
    record.check(claim, first.min().max(), "<=", sizes[-1])

record.value("longest", sizes[-1])
for quantity in [*BOUNDS, "risk", "best constant", "disc"]:
    record.value(f"chain_{quantity.replace(' ', '_')}", curve("Markov chain", quantity)[-1])

# %% [markdown]
# ## Coverage
#
# A bound may fail on a share $\delta$ of prompts. A setting is refuted if its coverage is lower
# than a true coverage of $1 - \delta$ could plausibly give. The same rule must refute the controls.

# %%
valid = [(name, bound) for name, process in processes.items() for bound in applicable(process)]


def margin(coverage: Estimate, settings: int = 1) -> float:
    """Coverage minus the least that is consistent with 1 - delta."""
    least = stats.binom.ppf(FALSE_ALARM / settings, coverage.samples, 1 - delta)
    return float(coverage.value - least / coverage.samples)


lowest, rows = {}, []
for bound in BOUNDS:
    curves = [curve(name, f"{bound} holds") for name, other in valid if other == bound]
    lowest[bound] = [min(at_n, key=lambda e: e.value) for at_n in zip(*curves, strict=True)]
    settings = [e for one in curves for e in one]
    failures = sum(round((1 - e.value) * e.samples) for e in settings)
    rows.append((bound, len(curves), len(settings), sum(e.samples for e in settings), failures))
    worst = min(margin(e, len(settings)) for e in settings)
    record.check(
        f"The {bound.replace(' ', '-')} bound keeps its coverage in every setting", worst, ">=", 0
    )
columns = ["bound", "processes", "settings", "prompts", "failures"]
record.table("failures", pd.DataFrame(rows, columns=columns))

# %%
figure, (left, right) = new_figure(2, height=3.5)
for index, bound in enumerate(BOUNDS):
    apart = [n * 1.2 ** (index - 1.5) for n in sizes]
    style = styles[bound] | {"fmt": styles[bound]["fmt"][0], "capsize": 0}
    plot_estimates(left, apart, lowest[bound], label=bound, **style)
left.set(title="Within their conditions", ylabel="lowest coverage of any process")
under_drift = {"no disc": "finite alphabet, no disc", "data only": "data only, not homogeneous"}
for (bound, label), fmt in zip(under_drift.items(), ["D-", "v:"], strict=True):
    coverage = curve("linear drift", f"{bound} holds")
    plot_estimates(right, sizes, coverage, color=Colour.CONTROL, fmt=fmt, label=label)
right.set(title="Two controls under drift", ylabel="coverage")
for ax in (left, right):
    promise = r"$1 - \delta$" if ax is right else None
    ax.axhline(1 - delta, color=Colour.INK, linestyle=":", linewidth=1, label=promise)
    ax.set(xscale="log", xlabel="demonstrations $N$")
    ax.minorticks_off()
figure.legend(loc="outside upper center", ncols=4)
pairs = [*valid, *(("linear drift", bound) for bound in under_drift)]
record.figure(
    "coverage",
    figure,
    tabulate([(name, f"{bound} holds") for name, bound in pairs]),
    alt="Left: all four bounds have coverage at or very near 1 for every prompt length, above the "
    "promised level. Right: under drift, the coverage of the finite-alphabet bound without "
    "discrepancy and of the data-only bound falls from 1 to 0 as the prompt grows.",
)

# %% [markdown]
# ## The rate
#
# The *deviation* is the mean past risk minus the observed loss. We fit its slope on the Markov
# chain from $N = 100$ on. For the lower bound, take a fixed predictor whose losses are fair coins:
# its deviation is binomial, so nothing needs to be simulated.

# %%
squares = curve("Markov chain", "squared deviation")
rate = pd.DataFrame({"N": sizes, "rms": [math.sqrt(e.value) for e in squares]})
rate["standard_error"] = [e.standard_error for e in squares] / (2 * rate["rms"])
rate["allowance"] = [stability_bound(0.0, 0.0, n, 0.0, 0.0, delta).item() for n in sizes]
rate["coin_quantile"] = 0.5 - stats.binom.ppf(delta, sizes, 0.5) / rate["N"]
rate["lower_bound"] = 1 / (4 * rate["N"] ** 0.5)

fitted = rate[rate["N"] >= 100]
slope = loglog_slope(fitted["N"], fitted["rms"], fitted["standard_error"])
record.value("slope", slope)
record.check("The deviation falls with slope -1/2", abs(slope.value + 0.5), "<=", slope_tolerance)


def coin_tail(gap: Any) -> Any:
    """The exact chance that 1/2 - emp is at least `gap`, at each N."""
    return stats.binom.cdf(rate["N"] * (0.5 - gap), sizes, 0.5)


full, halved = coin_tail(rate["allowance"]), coin_tail(rate["allowance"] / 2)
record.value("coin_failure", full[-1])
record.value("coin_failure_halved", halved[-1])
record.check("On fair coins the bound fails with chance at most δ", full.max(), "<=", delta)
record.check("With half its deviation term it fails too often", halved[-1], ">", delta)
reached = coin_tail(rate["lower_bound"]).min()
record.check("Fair coins reach the lower bound with chance at least 3/32", reached, ">=", 3 / 32)

# %%
figure, ax = new_figure(height=3.4)
ax.plot(sizes, rate["allowance"], color=Colour.BOUND, label="fixed predictor: the bound's term")
ax.plot(sizes, rate["coin_quantile"], "x", color=Colour.INK, label="fair coins: least valid term")
ax.plot(sizes, rate["lower_bound"], "--", color=Colour.BOUND, label=r"lower bound $1/(4\sqrt{N})$")
label = "the layer on the Markov chain: RMS"
ax.errorbar(sizes, rate["rms"], 1.96 * rate["standard_error"], fmt="o-", capsize=2, label=label)
ax.set(xscale="log", yscale="log", xlabel="demonstrations $N$", ylabel="deviation")
ax.minorticks_off()
ax.legend(loc="upper right")
record.figure(
    "rate",
    figure,
    rate,
    alt="Four parallel lines of slope minus one half on logarithmic axes. From the top: the "
    "bound's deviation term, the least term that is valid for fair coins, the lower bound, and the "
    "measured deviation of the layer.",
)

# %% [markdown]
# ## The feedback process
#
# Labels are uniform, and tokens record the earlier labels. One uniform draw gives a coordinate, its
# sign, and a spare sign. In the control, the tokens record the spare signs in place of the labels'.


# %%
@dataclass
class Uniform(Process):
    n_kinds: int

    def laws(self, states: Tensor) -> Tensor:
        law = states.new_full((self.n_kinds,), 1 / self.n_kinds, dtype=torch.float64)
        return law.expand(*states.shape[:-1], states.shape[-1] + 1, -1)

    def sample(self, n_blocks: int, trials: int, *, generator: torch.Generator) -> Tensor:
        return torch.randint(self.n_kinds, (trials, n_blocks), generator=generator)


def feedback(dim: int, control: bool, states: Tensor) -> dict[str, Tensor]:
    n, signs, spare = states.shape[-1], 2 * (states % 2) - 1, (states & 2) - 1
    gap = feedback_gap(states // 4, signs, spare if control else signs, dim)
    beta = loss_stability(n, 0.0, lipschitz=math.sqrt(dim) / 2, value_bound=1.0)
    allowance = torch.full_like(gap, printed_allowance(n, beta, delta))
    as_if_independent = stability_bound(0.5 - gap, 0.0, n, 1 / (n + 1), 0.0, delta)
    return {
        "gap": gap,
        "allowance": allowance,
        "Eq. 9 holds": gap <= allowance,
        "stability holds": as_if_independent >= 0.5,
    }


growing, fixed, unrelated = (
    [measure(partial(feedback, d or n, control), Uniform(4 * (d or n)), n) for n in feedback_sizes]
    for d, control in [(None, False), (fixed_dim, False), (None, True)]
)
record.value("feedback_blocks", feedback_sizes[-1])
record.value("feedback_gap", growing[-1]["gap"])
record.value("feedback_allowance", growing[-1]["allowance"].value)
record.value("unrelated_gap", unrelated[-1]["gap"])
# Student's quantile at the false-alarm rate, because the longest prompts may be few.
null = unrelated[-1]["gap"]
limit = stats.t.isf(FALSE_ALARM / 2, null.samples - 1)
record.check("With unrelated tokens the gap is zero", null.z_score(0), "<=", limit)

# %%
gaps = pd.DataFrame({"N": feedback_sizes, "allowance": [e["allowance"].value for e in growing]})
figure, ax = new_figure(height=3.4)
ax.plot(feedback_sizes, gaps["allowance"], color=Colour.PRINTED, label="Eq. 9 allows, for $d = N$")
for column, found_at, label, colour, fmt in [
    ("growing", growing, "feedback, $d = N$", Colour.CONTROL, "o-"),
    ("fixed", fixed, f"feedback, $d = {fixed_dim}$", Colour.MEASURED, "s-"),
    ("unrelated", unrelated, "unrelated tokens, $d = N$", Colour.BASELINE, "x--"),
]:
    estimates = [e["gap"] for e in found_at]
    gaps[[column, f"{column}_low", f"{column}_high"]] = [
        (e.value, e.low, e.high) for e in estimates
    ]
    plot_estimates(ax, feedback_sizes, estimates, color=colour, fmt=fmt, label=label)
ax.set(xscale="log", xlabel="demonstrations $N$", ylabel="risk minus observed loss")
ax.minorticks_off()
ax.legend(loc="upper right")
record.figure(
    "feedback",
    figure,
    gaps,
    alt="When the dimension grows with N, the gap between risk and observed loss stays level, and "
    "the allowance of Eq. 9 falls through it. At a fixed dimension the gap falls. With unrelated "
    "tokens it is zero.",
)

# %% [markdown]
# ## Breaking each bound
#
# Two more small cases. A *memoriser* sees fair labels on $N$ equally likely inputs, and answers
# with the mean label it saw for the query's input. It is not stable, and we pretend that it is.


# %%
def memoriser(states: Tensor) -> dict[str, Tensor]:
    n = states.shape[-1]
    minus, plus = counts(states, 2 * n).unflatten(-1, (n, 2)).unbind(-1)
    answer = (plus - minus) / (plus + minus).clamp(min=1)
    losses = torch.stack([answer + 1, answer - 1], dim=-1).flatten(-2).square() / 4
    emp, risk = observed_loss(states, losses), losses.mean(-1)
    return {
        "stability holds": risk <= stability_bound(emp, 0.0, n, 0.0, 0.0, delta),
        "four kinds holds": risk <= finite_alphabet_bound(emp, 0.0, n, N_KINDS, delta),
        "finite alphabet holds": risk <= finite_alphabet_bound(emp, 0.0, n, 2 * n, delta),
    }


memorised = measure(memoriser, Uniform(2 * control_blocks), control_blocks)
kept = margin(memorised["finite alphabet holds"])
record.check("With its true K the finite-alphabet bound covers a memoriser", kept, ">=", 0)

# %% [markdown]
# In the second the label is always $+1$, the values switch from $+1$ to $-1$ halfway, and the
# prediction is the mean of the values so far. It ignores the query, so the discrepancy is 0.
# Nothing is random here.

# %%
switched = (torch.arange(control_blocks) >= control_blocks // 2).long()
plus, minus = running_counts(switched, 2).unbind(-1)
answer = (plus - minus) / (plus + minus + 1)
running = ((answer - 1).square() / 4).unsqueeze(-1).expand(-1, 2)
whole, final_risk = prequential_bound(switched, running, 0.0, delta), running[-1, 0]
without_change = whole - prequential_terms(switched, running)[1].mean()
record.value("switch_risk", final_risk)
record.value("switch_bound", whole)
record.value("switch_without", without_change)
record.check("When the values switch, the prequential bound holds", whole, ">=", final_risk)
record.check("Without Δ it does not", without_change, "<", final_risk)

# %% [markdown]
# Each control must be refuted by the rule that the valid settings passed.

# %%
drifting, fed = results["linear drift", sizes[-1]], growing[-1]
controls = [
    ("Eq. 9 with the observed loss", "feedback", feedback_sizes[-1], fed["Eq. 9 holds"]),
    ("Theorem 5a with λ = 0", "feedback", feedback_sizes[-1], fed["stability holds"]),
    ("Theorem 5a with β = 0", "a memoriser", control_blocks, memorised["stability holds"]),
    ("Theorem 5c with K = 4", "a memoriser", control_blocks, memorised["four kinds holds"]),
    ("Theorem 5c without disc", "drift", sizes[-1], drifting["no disc holds"]),
    ("Theorem 5d", "drift", sizes[-1], drifting["data only holds"]),
]
for bound, case, _, held in controls:
    record.check(f"{bound} fails on {case}", margin(held), "<", 0)
rows = [
    (
        bound,
        case,
        n,
        f"{round(e.value * e.samples):,} of {e.samples:,}",
        f"{e.low:.3f} to {e.high:.3f}",
    )
    for bound, case, n, e in controls
]
record.table("controls", pd.DataFrame(rows, columns=["bound", "on", "N", "held", "95% interval"]))
