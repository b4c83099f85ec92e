import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from icl_companion.theory import simulation
from icl_companion.theory.paths import counts, draw, running_counts, scan
from icl_companion.theory.processes import (
    IID,
    ChangePoint,
    HiddenTopics,
    LinearDrift,
    MarkovChain,
    PolyaUrn,
    Process,
)
from icl_companion.theory.validation import ArgumentError


def tensor(data):
    return torch.tensor(data, dtype=torch.float64)


A, B = [0.5, 0.3, 0.2], [0.1, 0.2, 0.7]
P = [[0.6, 0.3, 0.1], [0.0, 0.5, 0.5], [0.2, 0.2, 0.6]]
TOPIC_START, TOPIC_MOVES = [0.3, 0.7], [[0.8, 0.2], [0.4, 0.6]]
EMISSION = [[0.9, 0.1], [0.3, 0.7]]
CHAIN = MarkovChain(tensor(P), tensor(A))
TOPICS = HiddenTopics(MarkovChain(tensor(TOPIC_MOVES), tensor(TOPIC_START)), tensor(EMISSION), 2)
N = 3


class Contrarian(Process):
    """A user's own process: it defines `laws` and nothing else."""

    def laws(self, states):
        return (-running_counts(states, 3)).softmax(-1)


# The chance of a whole path, query included, written without any conditional law of the package.
def chain_chance(path, start=A, moves=P):
    return start[path[0]] * math.prod(moves[a][b] for a, b in itertools.pairwise(path))


def urn_chance(path):
    ways = math.prod(math.gamma(2 * w + path.count(k)) / math.gamma(2 * w) for k, w in enumerate(A))
    return ways / math.gamma(2 + len(path))


def topics_chance(path):
    return sum(
        chain_chance(topics, TOPIC_START, TOPIC_MOVES)
        * math.prod(
            EMISSION[h][z // 2] * EMISSION[h][z % 2] for h, z in zip(topics, path, strict=True)
        )
        for topics in itertools.product(range(2), repeat=len(path))
    )


def contrarian_chance(path):
    return math.prod(
        math.exp(-path[:t].count(z)) / sum(math.exp(-path[:t].count(k)) for k in range(3))
        for t, z in enumerate(path)
    )


CASES = {
    "iid": (IID(tensor(A)), 3, lambda path: math.prod(A[z] for z in path)),
    "chain": (CHAIN, 3, chain_chance),
    "urn": (PolyaUrn(2 * tensor(A)), 3, urn_chance),
    "drift": (
        LinearDrift(tensor(A), tensor(B)),
        3,
        lambda path: math.prod(A[z] + t / N * (B[z] - A[z]) for t, z in enumerate(path)),
    ),
    "change": (
        ChangePoint(tensor(A), tensor(B), 2 / 3),
        3,
        lambda path: math.prod((A if t < 2 else B)[z] for t, z in enumerate(path)),
    ),
    "topics": (TOPICS, 4, topics_chance),
    "own": (Contrarian(), 3, contrarian_chance),
}
every_process = pytest.mark.parametrize(("process", "kinds", "chance"), CASES.values(), ids=CASES)


@every_process
def test_laws_multiply_to_the_chance_of_every_short_path(process, kinds, chance):
    paths = list(itertools.product(range(kinds), repeat=N + 1))
    states = torch.tensor(paths)
    found = process.laws(states[:, :-1]).gather(-1, states[..., None]).prod(1)[:, 0]
    torch.testing.assert_close(found, tensor([chance(path) for path in paths]), rtol=1e-12, atol=0)
    assert found.sum().item() == pytest.approx(1)


@every_process
def test_samples_have_those_chances(process, kinds, chance, generator):
    trials = 40_000
    codes = process.sample(N, trials, generator=generator) @ kinds ** torch.arange(N - 1, -1, -1)
    seen, paths = counts(codes, kinds**N), itertools.product(range(kinds), repeat=N)
    expected = trials * tensor([sum(chance((*path, z)) for z in range(kinds)) for path in paths])
    assert seen[expected == 0].sum() == 0
    assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-5


@every_process
def test_laws_take_any_leading_dimensions(process, kinds, chance, generator):
    states = process.sample(5, 6, generator=generator)
    flat = process.laws(states)
    torch.testing.assert_close(process.laws(states.view(2, 3, 5)), flat.reshape(2, 3, 6, kinds))
    torch.testing.assert_close(process.laws(states[0]), flat[0])


@pytest.mark.parametrize("n_blocks", [1, 2, 7, 64, 101])
def test_the_chain_scan_draws_the_same_path_as_the_loop(n_blocks):
    fast = CHAIN.sample(n_blocks, 5, generator=torch.Generator().manual_seed(1))
    slow = Process.sample(CHAIN, n_blocks, 5, generator=torch.Generator().manual_seed(1))
    assert torch.equal(fast, slow)


def test_the_filter_matches_a_loop_on_a_path_too_long_for_plain_products(generator):
    states = TOPICS.sample(1500, 1, generator=generator)[0]
    blocks = torch.stack([torch.outer(row, row).flatten() for row in tensor(EMISSION)])
    belief, moves = tensor(TOPIC_START), tensor(TOPIC_MOVES)
    for z in states:
        belief = belief * blocks[:, z] @ moves
        belief /= belief.sum()
    torch.testing.assert_close(TOPICS.laws(states)[-1], belief @ blocks)


@given(st.lists(st.integers(-9, 9), max_size=40))
def test_scan_is_a_running_product(steps):
    found = scan(torch.tensor([[3]]), torch.tensor([steps], dtype=torch.long), torch.add)
    assert found[0].tolist() == list(itertools.accumulate(steps, initial=3))


def test_a_kind_of_probability_zero_is_never_drawn():
    law = tensor([0, 0.5, 0.4999999, 0])
    assert draw(law, tensor([0, 1 - 2**-53])).tolist() == [1, 2]


def test_an_urn_with_tiny_weights_repeats_its_first_draw(generator):
    states = PolyaUrn(tensor([1e-9, 1e-9])).sample(20, 400, generator=generator)
    assert (states == states[:, :1]).all()
    assert stats.binomtest(int(states[:, 0].sum()), 400).pvalue > 1e-5


def test_a_blocks_tokens_are_its_digits_with_the_highest_first():
    process = HiddenTopics(TOPICS.topics, tensor([A, B]), 3)
    assert process.tokens(torch.tensor([5, 21])).tolist() == [[0, 1, 2], [2, 1, 0]]


def test_contraction_is_the_largest_variation_between_rows():
    assert CHAIN.contraction == pytest.approx(0.6)
    assert MarkovChain.sticky(tensor(A), 0.3).contraction == pytest.approx(0.3)


def test_average_matches_the_stored_samples_in_batches_of_bounded_size(generator, monkeypatch):
    monkeypatch.setattr(simulation, "BATCH_BLOCKS", 70)
    batches = []

    def statistics(states):
        batches.append(1e9 + states.double().mean(-1))
        return {"offset mean": batches[-1]}

    mean, error = simulation.average(statistics, CHAIN, 10, 100, generator=generator)["offset mean"]
    assert [len(batch) for batch in batches] == [7] * 14 + [2]
    samples = torch.cat(batches) - 1e9
    assert mean - 1e9 == pytest.approx(samples.mean().item(), abs=1e-6)
    assert error == pytest.approx(samples.std().item() / 10)


class Unnormalised(Process):
    def laws(self, states):
        return running_counts(states, 2) + 1


BAD = [
    ("transition", lambda: MarkovChain(tensor([[0.5, 0.6], [0.5, 0.5]]), tensor([0.5, 0.5]))),
    ("transition", lambda: MarkovChain(tensor([[1.5, -0.5], [0.5, 0.5]]), tensor([0.5, 0.5]))),
    ("transition", lambda: MarkovChain(tensor(P), tensor([0.5, 0.5]))),
    ("initial", lambda: MarkovChain(tensor(P), tensor([math.nan, 0.5, 0.5]))),
    ("stickiness", lambda: MarkovChain.sticky(tensor(A), 1.5)),
    ("law", lambda: IID(tensor(P))),
    ("law", lambda: IID(tensor([0.3333] * 3))),
    ("end", lambda: LinearDrift(tensor(A), tensor([0.5, 0.5]))),
    ("fraction", lambda: ChangePoint(tensor(A), tensor(B), math.nan)),
    ("weights", lambda: PolyaUrn(tensor([1.0, 0.0]))),
    ("emission", lambda: HiddenTopics(CHAIN, tensor(EMISSION), 2)),
    ("block_length", lambda: HiddenTopics(TOPICS.topics, tensor(EMISSION), 40)),
    ("states", lambda: CHAIN.laws(torch.tensor([0, 3]))),
    ("states", lambda: CHAIN.laws(tensor([0, 1]))),
    (
        "states",
        lambda: HiddenTopics(TOPICS.topics, torch.eye(2).double(), 2).laws(torch.tensor([1])),
    ),
    ("n_blocks", lambda: CHAIN.sample(0, 1, generator=torch.Generator())),
    ("laws", lambda: Unnormalised().sample(2, 1, generator=torch.Generator())),
    ("trials", lambda: simulation.average(dict, CHAIN, 5, 1, generator=torch.Generator())),
]


@pytest.mark.parametrize(("name", "call"), BAD)
def test_bad_arguments_are_named(name, call, unchecked_shapes):
    with pytest.raises(ArgumentError, match=name):
        call()
