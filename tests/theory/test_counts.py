import itertools
from collections import Counter
from functools import partial

import pytest
import torch
from scipy import stats

from icl_companion.report import FALSE_ALARM
from icl_companion.theory.counts import (
    SIGNS,
    clip_constants,
    clip_layer,
    draw_log_kernel,
    predict_from_counts,
    sign_losses,
    sticky_prompts,
)
from icl_companion.theory.features import positive_features
from icl_companion.theory.kernels import prf_attention
from icl_companion.theory.processes import MarkovChain
from icl_companion.theory.sampling import normal, on_sphere
from icl_companion.theory.transformer import Layer, Transformer
from icl_companion.theory.validation import ArgumentError

tensor = partial(torch.tensor, dtype=torch.float64)


def written_out(model, kinds, counts, query, **attention):
    x = torch.cat([kinds.repeat_interleave(counts.long(), dim=0), query[None]])
    return model(x, "prefix", prefix=len(x) - 1, **attention)[-1]


@pytest.mark.parametrize(("heads", "skip_scale"), [(1, None), (2, None), (2, 0.5)])
def test_counts_give_the_real_transformer(generator, heads, skip_scale):
    layers = [Layer.random(4, heads=heads, generator=generator) for _ in range(3)]
    model = Transformer(layers, skip_scale)
    kinds, queries = 2 * normal(3, 4, generator=generator), 2 * normal(2, 4, generator=generator)
    counts = tensor([[3, 1, 5], [0, 2, 1], [0, 0, 1]])
    expected = [[written_out(model, kinds, row, query) for query in queries] for row in counts]
    expected = torch.stack([torch.stack(row) for row in expected])
    assert (expected[0] - expected[1]).abs().max() > 1e-3  # the stack has not collapsed
    result = predict_from_counts(model, kinds, counts, queries)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("key_scale", [0.5, 1.0])
def test_sign_losses_with_random_features_give_the_real_pipeline(key_scale):
    model = Transformer([clip_layer(2, 1.5, key_scale)] * 2)
    counts, kinds = tensor([[7, 2, 1, 6], [3, 4, 5, 1]]), tensor(SIGNS)
    log_kernel = draw_log_kernel(50, 2, generator=torch.Generator().manual_seed(1))
    omegas = normal(2, 50, 1, generator=torch.Generator().manual_seed(1))
    for row, omega, losses in zip(
        counts, omegas, sign_losses(model, counts, log_kernel), strict=True
    ):
        attention = partial(prf_attention, omega=omega)
        for (a, y), loss in zip(SIGNS, losses, strict=True):
            output = written_out(model, kinds, row, tensor([a, 0]), attention=attention)
            assert loss.item() == pytest.approx(abs(output[1].item() - y) / 2, abs=1e-12)


def test_the_series_is_eq_3_across_chunks():
    n_features = 2**16 + 160
    log_kernel = draw_log_kernel(n_features, 1, generator=torch.Generator().manual_seed(2))
    omega = normal(n_features, 1, generator=torch.Generator().manual_seed(2))
    z = torch.linspace(-1, 1, 5, dtype=torch.float64).view(1, 1, 5, 1)
    phi = positive_features(z, omega)
    torch.testing.assert_close(log_kernel(z, z), (phi @ phi.mT).log(), rtol=0, atol=1e-12)


def test_clip_constants_cover_the_ball(generator):
    layer, c = clip_layer(2, 4.0, 0.5), clip_constants(2, 4.0, 0.5, depth=2)
    radius = 2**0.5
    assert c.score_bound == pytest.approx(radius**2 * (layer.w_q[0].T @ layer.w_k[0]).norm().item())
    x = radius * on_sphere(2000, 4, 2, generator=generator)
    y = 0.999 * x + 0.001 * radius * on_sphere(2000, 4, 2, generator=generator)
    moved = (layer(x, "full") - layer(y, "full")).norm(dim=-1).amax(-1)
    assert c.m_f / 2 < (moved / (x - y).norm(dim=-1).amax(-1)).max() <= c.lipschitz
    q, k, v = layer.project(layer(10 * x, "full"))
    assert max(q.abs().max(), k.abs().max()) == pytest.approx(c.norm_bound)
    assert v.norm(dim=-1).max() == pytest.approx(c.value_bound)
    assert k.shape[-1] == c.key_dim


def test_clip_constants_are_attained_by_the_sign_loss():
    model, c = Transformer([clip_layer(2, 2.0, 0.0)]), clip_constants(2, 2.0, 0.0, depth=1)
    # Uniform attention over three labels and the query's 0 gives 1/4 or -1/4, and the gain doubles.
    losses = sign_losses(model, tensor([[1, 2, 0, 0], [2, 1, 0, 0]]))
    assert losses.diff(dim=0).abs().max() == pytest.approx(c.loss_lipschitz * c.m_f * (2 / 4))
    assert sign_losses(model, tensor([9, 0, 0, 0])).max() == pytest.approx(c.loss_max)


def test_sticky_prompts_follow_the_chain_by_enumeration(generator):
    law, stickiness, n_blocks, trials = tensor([0.5, 0.3, 0.2]), 0.4, 4, 50_000
    paths = torch.tensor(list(itertools.product(range(3), repeat=n_blocks)))
    laws = MarkovChain.sticky(law, stickiness).laws(paths)
    chances = laws[:, :-1].gather(-1, paths[..., None]).prod(-2).flatten()
    tallies = torch.nn.functional.one_hot(paths, 3).sum(-2)

    def outcomes(*parts):
        return map(tuple, (1e6 * torch.cat(parts, -1)).round().tolist())

    expected = Counter()
    for key, chance in zip(
        outcomes(tallies, laws[:, :-1].mean(-2), laws[:, -1]), chances.tolist(), strict=True
    ):
        expected[key] += trials * chance
    prompts = sticky_prompts(law, stickiness, n_blocks, trials, generator=generator)
    seen = Counter(outcomes(*prompts))
    assert set(seen) == set(expected)
    assert stats.chisquare([seen[k] for k in expected], [*expected.values()]).pvalue > FALSE_ALARM


@pytest.mark.parametrize("stickiness", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("n_blocks", [1, 10**15])
def test_extreme_prompts_have_n_blocks(generator, stickiness, n_blocks):
    prompts = sticky_prompts(tensor([0.5, 0, 0.5]), stickiness, n_blocks, 20, generator=generator)
    assert (prompts.tally.sum(-1) == n_blocks).all()
    assert (prompts.tally[:, 1] == 0).all()


def test_bad_arguments_are_named(generator):
    model, law = Transformer([clip_layer(2, 1.0, 3.0)]), tensor([0.5, 0.5])
    for counts in ([0, 0, 0, 0], [-1, 2, 2, 2], [1, 1, 1, float("inf")]):
        with pytest.raises(ArgumentError, match="counts"):
            sign_losses(model, tensor(counts))
    with pytest.raises(ArgumentError, match=r"q \+ k"):
        sign_losses(model, tensor([[1, 1, 1, 1]]), draw_log_kernel(4, 1, generator=generator))
    with pytest.raises(ArgumentError, match="stickiness"):
        sticky_prompts(law, 1.5, 10, 1, generator=generator)
    with pytest.raises(ArgumentError, match="n_blocks"):
        sticky_prompts(law, 0.5, 0, 1, generator=generator)
