import itertools
import math
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from icl_companion.theory.attention import softmax_attention
from icl_companion.theory.discrepancy import (
    discrepancy,
    law_shift,
    mmd,
    mmd_bound,
    observed_loss,
    recent_shift,
    risks,
    total_variation_bound,
)
from icl_companion.theory.paths import counts
from icl_companion.theory.processes import IID, ChangePoint
from icl_companion.theory.reference import (
    best_constant_risk,
    label_law,
    layer_losses,
    reference_processes,
    squared_loss_discrepancy,
)
from icl_companion.theory.stability import loss_stability
from icl_companion.theory.validation import ArgumentError

PROCESSES = reference_processes()
LABELS = torch.tensor([-1.0, 1, -1, 1], dtype=torch.float64)
GRID = torch.linspace(-1, 1, 101, dtype=torch.float64)
GRID_LOSSES = (torch.cartesian_prod(GRID, GRID).repeat_interleave(2, dim=1) - LABELS) ** 2 / 4
GRID_ERROR = 0.02**2 / 16

laws = (
    st.lists(st.floats(0.001, 1), min_size=4, max_size=4)
    .map(lambda w: torch.tensor(w, dtype=torch.float64))
    .map(lambda w: w / w.sum())
)
prompts = st.lists(st.integers(0, 3), min_size=1, max_size=12).map(torch.tensor)


def every_path(process, n_blocks):
    """All paths of N blocks and a query, with their chances."""
    paths = torch.cartesian_prod(*[torch.arange(4)] * (n_blocks + 1))
    return paths, process.laws(paths[:, :-1]).gather(-1, paths[..., None]).prod(1)[:, 0]


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
def test_risks_and_discrepancy_match_conditioning_on_every_short_path(process):
    n, mass = 3, defaultdict(float)
    for path, chance in zip(*(x.tolist() for x in every_path(process, n)), strict=True):
        for t in range(n + 2):
            mass[tuple(path[:t])] += chance

    for path in itertools.product(range(4), repeat=n):

        def risk(loss, t, path=path):
            return sum(mass[*path[:t], z] * loss[..., z] for z in range(4)) / mass[path[:t]]

        states = torch.tensor(path)
        conditional, losses = process.laws(states), layer_losses(counts(states, 4))
        expected = torch.stack([risk(losses, t) for t in range(n + 1)])
        torch.testing.assert_close(risks(conditional, losses), expected, rtol=0, atol=1e-14)

        searched = (risk(GRID_LOSSES, n) - sum(risk(GRID_LOSSES, t) for t in range(n)) / n).max()
        shift = law_shift(conditional)
        assert abs(discrepancy(shift, GRID_LOSSES) - searched) < 1e-14
        assert -1e-14 <= squared_loss_discrepancy(shift) - searched <= GRID_ERROR


@given(prompts, st.floats(0, 6))
def test_the_reference_layer_is_softmax_attention(states, score):
    keys = math.sqrt(score) * (2.0 * (states // 2) - 1).double()
    values = torch.cat([LABELS[states], torch.zeros(1)])[:, None]
    answers = []
    for sign in (-1, -1, 1, 1):
        q = torch.tensor([[sign * math.sqrt(score)]], dtype=torch.float64)
        answers.append(softmax_attention(q, torch.cat([keys[:, None], q]), values)[0])
    expected = (torch.cat(answers) - LABELS) ** 2 / 4
    torch.testing.assert_close(layer_losses(counts(states, 4), score), expected)
    torch.testing.assert_close(observed_loss(states, expected), expected[states].mean())


@given(prompts, st.floats(0, 3))
def test_the_reference_layer_has_the_stability_of_lemma_3b(states, score):
    neighbours = states.repeat(4, 1)
    neighbours[:, 0] = torch.arange(4)
    losses = layer_losses(counts(neighbours, 4), score)
    assert (losses.amax(0) - losses.amin(0)).max() <= loss_stability(len(states), score, 1, 1)


@given(laws)
def test_the_best_constant_matches_a_search(law):
    searched = ((GRID[:, None] - LABELS) ** 2 / 4 @ law).min()
    assert -1e-14 <= searched - best_constant_risk(law) <= GRID_ERROR


@given(laws, laws)
def test_total_variation_is_the_discrepancy_of_all_losses(a, b):
    every_loss = torch.cartesian_prod(*[torch.tensor([0.0, 3.0], dtype=torch.float64)] * 4)
    torch.testing.assert_close(total_variation_bound(a - b, 3.0), discrepancy(a - b, every_loss))
    assert squared_loss_discrepancy(a - b) <= total_variation_bound(a - b) + 1e-14


@given(laws, laws, st.floats(0.3, 5))
def test_the_mmd_bound_holds_and_is_attained(a, b, width):
    line = torch.arange(4.0, dtype=torch.float64)
    gram = (-(line - line[:, None]).abs() / width).exp()
    shift = a - b
    assert discrepancy(shift, GRID_LOSSES) <= mmd_bound(shift, gram, GRID_LOSSES) + 1e-12
    witness = (gram @ shift + 0.7)[None]
    witnesses = torch.cat([witness / 2, witness, -witness])  # only the largest norm counts
    torch.testing.assert_close(mmd_bound(shift, gram, witnesses), discrepancy(shift, witnesses))
    torch.testing.assert_close(
        mmd(shift, gram) ** 2, a @ gram @ a - 2 * a @ gram @ b + b @ gram @ b
    )


def test_the_label_is_wrong_as_often_as_the_noise_says():
    law, inputs = label_law(0.2), torch.arange(4) // 2
    assert law[2 * inputs - 1 != LABELS].sum() == pytest.approx(0.2)
    assert law[inputs == 1].sum() == pytest.approx(0.5)


def test_the_stickiness_is_the_contraction_of_both_reference_chains():
    processes = reference_processes(stickiness=0.2)
    assert processes["Markov chain"].contraction == pytest.approx(0.2)
    assert processes["hidden topics"].topics.contraction == pytest.approx(0.2)


def test_weights_on_the_blocks_after_a_change_remove_the_shift():
    conditional = PROCESSES["change point"].laws(torch.zeros(10, dtype=torch.long))
    weights = torch.tensor([0] * 8 + [0.5, 0.5], dtype=torch.float64)
    assert law_shift(conditional, weights).abs().max() == 0
    assert squared_loss_discrepancy(law_shift(conditional)).item() == pytest.approx(0.48)


def test_recent_shift_is_the_window_minus_the_whole():
    assert recent_shift(torch.tensor([0, 0, 2, 1]), 3, 2).tolist() == [-0.5, 0.25, 0.25]


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
def test_the_last_m_estimate_keeps_its_error_bound(process, generator):
    n, m = 2000, 200
    states = process.sample(n, 30, generator=generator)
    conditional = process.laws(states)
    exact, estimate = law_shift(conditional), recent_shift(states, 4, m)
    error = (squared_loss_discrepancy(exact) - squared_loss_discrepancy(estimate)).abs().mean()
    staleness = total_variation_bound(law_shift(conditional[:, -m - 1 :])).mean()
    assert error <= staleness + m**-0.5 + n**-0.5


def test_two_processes_give_the_same_prompts_and_different_discrepancies():
    pair = IID(label_law(0.1)), ChangePoint(label_law(0.1), label_law(0.7), 1.0)
    a, b = (p.sample(50, 3, generator=torch.Generator().manual_seed(0)) for p in pair)
    assert torch.equal(a, b)
    found = [squared_loss_discrepancy(law_shift(p.laws(a[0]))).item() for p in pair]
    assert found == pytest.approx([0, 0.6])


SHIFT, ROWS = label_law(0.7) - label_law(0.1), label_law(0.1).expand(3, 4)
BAD = [
    ("laws", lambda: law_shift(2 * ROWS)),
    ("laws", lambda: law_shift(ROWS[:1])),
    ("weights", lambda: law_shift(ROWS, label_law(0.1))),
    ("losses", lambda: risks(ROWS, LABELS * math.inf)),
    ("losses", lambda: discrepancy(SHIFT, GRID_LOSSES[:, :3])),
    ("shift", lambda: total_variation_bound(SHIFT * math.nan)),
    ("window", lambda: recent_shift(torch.tensor([0, 1]), 2, 3)),
    ("gram", lambda: mmd(SHIFT, -torch.eye(4).double())),
    ("gram", lambda: mmd_bound(SHIFT, torch.ones(4, 4).double(), GRID_LOSSES)),
    ("counts", lambda: layer_losses(LABELS)),
    ("counts", lambda: layer_losses(LABELS[:3].abs())),
    ("shift", lambda: squared_loss_discrepancy(SHIFT[:2])),
    ("noise", lambda: label_law(2.0)),
]


@pytest.mark.parametrize(("name", "call"), BAD)
def test_bad_arguments_are_named(name, call, unchecked_shapes):
    with pytest.raises(ArgumentError, match=name):
        call()
