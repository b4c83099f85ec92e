# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Notebook: dependence and drift together
#
# One process with two dials: how often a demonstration repeats the one before it, and how far the
# labelling rule has moved by the time of the query. For each setting of the two we compute the
# exact risk of the reference layer, and two bounds on it.

# %% tags=["parameters"]
# Seed of every random draw.
seed: int = 0
# Chances that a demonstration repeats the one before it, lambda.
stickinesses: list[float] = [0.0, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9]  # in [0, 0.99]; quick [0.0, 0.9]
# Rises in the chance of a wrong label, which starts at 0.1, between the first block and the query.
drifts: list[float] = [0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5]  # in [0, 0.9]; quick [0.0, 0.4]
# Numbers of demonstrations, N.
sizes: list[int] = [10, 30, 100, 300, 1000, 3000, 10000]  # in [1, 1e7]; quick [10, 10000]
# Prompts in each setting.
trials: int = 200  # in [2, 1e6]; quick 50
# The chance that a bound may fail.
delta: float = 0.05  # in [1e-12, 0.999]

# %%
import itertools
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from icl_companion.report import (
    FALSE_ALARM,
    Colour,
    Record,
    new_figure,
    require_memory,
    z_threshold,
)
from icl_companion.theory.bounds import finite_alphabet_bound, stability_bound
from icl_companion.theory.discrepancy import law_shift, observed_loss
from icl_companion.theory.paths import counts
from icl_companion.theory.processes import LinearDrift, Process
from icl_companion.theory.reference import (
    N_KINDS,
    best_constant_risk,
    label_law,
    layer_losses,
    squared_loss_discrepancy,
)
from icl_companion.theory.simulation import average
from icl_companion.theory.stability import loss_stability

record = Record()
generator = torch.Generator().manual_seed(seed)
stickinesses, drifts, sizes = (sorted(set(values)) for values in (stickinesses, drifts, sizes))
require_memory(20 * sizes[-1], sizes=sizes)

# %% [markdown]
# ## The process
#
# Each block repeats the last with probability $\lambda$, and is otherwise drawn afresh from a law
# that drifts. That is a Markov chain whose transitions change with time, with contraction
# $\lambda$ at every step.


# %%
@dataclass(frozen=True)
class StickyDrift(Process):
    fresh: LinearDrift
    stickiness: float

    def laws(self, states: Tensor) -> Tensor:
        fresh, last = self.fresh.laws(states), torch.eye(N_KINDS, dtype=torch.float64)[states]
        later = fresh[..., 1:, :].lerp(last, self.stickiness)
        return torch.cat([fresh[..., :1, :], later], dim=-2)

    def sample(self, n_blocks: int, trials: int, *, generator: torch.Generator) -> Tensor:
        fresh = self.fresh.sample(n_blocks, trials, generator=generator)
        redrawn = torch.rand(fresh.shape, generator=generator) >= self.stickiness
        return fresh.gather(-1, (redrawn * torch.arange(n_blocks)).cummax(-1).values)


def process_at(stickiness: float, drift: float) -> StickyDrift:
    return StickyDrift(LinearDrift(label_law(0.1), label_law(0.1 + drift)), stickiness)


# %% [markdown]
# The risks below are exact only if `sample` follows `laws`. If it does, a block's probability under
# its own conditional law has a known mean: the sum of that law's squares.


# %%
def surprise(process: Process, states: Tensor) -> dict[str, Tensor]:
    laws = process.laws(states)[:, :-1]
    drawn = laws.gather(-1, states.unsqueeze(-1)).squeeze(-1)
    return {"excess": (drawn - laws.square().sum(-1)).mean(-1)}


both = process_at(0.5, 0.8)
excess, error = average(partial(surprise, both), both, 100, 5000, generator=generator)["excess"]
record.check("The sampler follows the conditional laws", abs(excess) / error, "<=", z_threshold())

# %% [markdown]
# ## Every setting
#
# The control is the finite-alphabet bound with its discrepancy left out.

# %%
BOUNDS = ["stability", "finite alphabet", "no disc"]


def evaluate(process: StickyDrift, states: Tensor) -> dict[str, Tensor]:
    n, laws = states.shape[-1], process.laws(states)
    losses = layer_losses(counts(states, N_KINDS))
    risk, emp = (laws[:, -1] * losses).sum(-1), observed_loss(states, losses)
    disc, beta = squared_loss_discrepancy(law_shift(laws)), loss_stability(n, 1.0, 1.0, 1.0)
    bounds = {
        "stability": stability_bound(emp, disc, n, beta, process.stickiness, delta),
        "finite alphabet": finite_alphabet_bound(emp, disc, n, N_KINDS, delta),
        "no disc": finite_alphabet_bound(emp, 0.0, n, N_KINDS, delta),
    }
    failures = {f"{name} fails": risk > bound for name, bound in bounds.items()}
    measured = {"risk": risk, "best constant": best_constant_risk(laws[:, -1])}
    return measured | {"emp": emp, "disc": disc} | bounds | failures


rows, t = [], stats.t.ppf(0.975, trials - 1)
for stickiness, drift, n in itertools.product(stickinesses, drifts, sizes):
    process = process_at(stickiness, drift)
    found = average(partial(evaluate, process), process, n, trials, generator=generator)
    means = {name: value for name, (value, _) in found.items()}
    setting = {"stickiness": stickiness, "drift": drift, "N": n}
    rows.append(setting | means | {"risk margin": t * found["risk"][1]})
grid = pd.DataFrame(rows).round(5)

worst = {name: grid[f"{name} fails"].max() for name in BOUNDS}
allowed = stats.binom.isf(FALSE_ALARM / len(grid), trials, delta) / trials
record.value("settings", len(grid))
record.value("longest", sizes[-1])
record.check("Theorem 5a fails too often in no setting", worst["stability"], "<=", allowed)
record.check("Nor does Theorem 5c", worst["finite alphabet"], "<=", allowed)
record.check("Without the discrepancy, Theorem 5c does", worst["no disc"], ">", allowed)

# %% [markdown]
# The picture turns one dial at a time, on the longest prompts, with the other at its lowest. Its
# table holds the whole grid.

# %%
figure, axes = new_figure(2, height=3.8, sharey=True)
longest = grid[grid["N"] == sizes[-1]]
dials = [
    ("Dependence", "stickiness", "drift", r"chance of a repeat, $\lambda$"),
    ("Drift", "drift", "stickiness", "rise in the chance of a wrong label"),
]
curves = [
    ("stability", "^-", Colour.BOUND, "stability bound (5a)"),
    ("finite alphabet", "D-", Colour.SECONDARY, "finite-alphabet bound (5c)"),
    ("no disc", "s:", Colour.CONTROL, "5c without the discrepancy"),
    ("best constant", "--", Colour.BASELINE, "best constant predictor"),
]
for ax, (title, dial, held, label) in zip(axes, dials, strict=True):
    part = longest[longest[held] == longest[held].min()]
    for name, style, colour, legend in curves:
        ax.plot(part[dial], part[name], style, color=colour, label=legend, markersize=3.5)
    risk = part[dial], part["risk"], part["risk margin"]
    ax.errorbar(*risk, fmt="o-", color=Colour.INK, markersize=3.5, label="exact risk")
    ax.axhline(1, color=Colour.INK, linestyle=":", linewidth=1, label="largest loss")
    ax.set(title=title, xlabel=label, ylim=(0, 1.05))
axes[0].set_ylabel("risk on the query, and bounds")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
record.figure(
    "dials",
    figure,
    grid,
    alt="Left: as repeats grow likelier, the mean risk stays level and both bounds rise. Right: as "
    "drift grows, the risk rises with both bounds above it, and passes the bound that has no "
    "discrepancy.",
)
