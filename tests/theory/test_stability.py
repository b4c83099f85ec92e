import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from icl_companion.theory.attention import attention_weights, softmax_attention
from icl_companion.theory.sampling import normal, on_sphere
from icl_companion.theory.stability import block_share_bound, leave_one_block_out, loss_stability
from icl_companion.theory.transformer import Layer
from icl_companion.theory.validation import ArgumentError

seeds = st.integers(0, 2**32).map(lambda seed: torch.Generator().manual_seed(seed))


def recompute(q, k, v, sizes):
    """Cut each block out and run torch's attention on what is left."""
    batch = torch.broadcast_shapes(q.shape[:-1], k.shape[:-2], v.shape[:-2])
    q, k, v = (x.expand(*batch, -1, -1) for x in (q.unsqueeze(-2), k, v))
    outputs, start = [], 0
    for size in sizes:
        stay = [i for i in range(k.shape[-2]) if not start <= i < start + size]
        outputs.append(scaled_dot_product_attention(q, k[..., stay, :], v[..., stay, :]))
        start += size
    return torch.cat(outputs, dim=-2)


def draw(tokens, generator, batches=((), (), ())):
    shapes = [(4,), (tokens, 4), (tokens, 3)]
    return [normal(*b, *s, generator=generator) for b, s in zip(batches, shapes, strict=True)]


@given(
    seeds,
    st.lists(st.integers(1, 4), min_size=2, max_size=6),
    st.integers(0, 3),
    st.sampled_from([0.0, 1.0, 30.0, 3000.0]),
)
def test_leaving_out_matches_recomputation(generator, sizes, keep_last, scale):
    q, k, v = draw(sum(sizes) + keep_last, generator, [(5,)] * 3)
    fast = leave_one_block_out(scale * q, k, v, sizes, keep_last=keep_last)
    torch.testing.assert_close(fast, recompute(scale * q, k, v, sizes), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("given_sizes", "sizes"), [(2, [2, 2, 2]), ((1, 5), [1, 5]), (6, [6])])
@pytest.mark.parametrize(
    "batches", [[(2,), (), ()], [(), (2,), ()], [(), (), (2,)], [(2, 1), (3,), (4, 1, 1)]]
)
def test_leading_dimensions_broadcast(generator, given_sizes, sizes, batches):
    q, k, v = draw(7, generator, batches)
    fast = leave_one_block_out(q, k, v, given_sizes, keep_last=1)
    torch.testing.assert_close(fast, recompute(q, k, v, sizes))


@pytest.mark.parametrize("lead", [15.0, 100.0, 1e4])
@pytest.mark.parametrize("leader", [0, 3, 8])
def test_float32_stays_accurate_when_one_token_holds_the_attention(generator, lead, leader):
    q, k, v = (x.float() for x in draw(9, generator))
    k[leader] += 2 * lead * q / q.square().sum()
    assert attention_weights(q[None], k)[0, leader] > 0.999
    exact = recompute(q.double(), k.double(), v.double(), [2] * 4)
    fast = leave_one_block_out(q, k, v, 2, keep_last=1)
    torch.testing.assert_close(fast, exact.float(), rtol=1e-5, atol=1e-6)


def test_a_block_of_huge_values_leaves_no_trace():
    k, v = torch.tensor([[1.0], [0.0], [1.0]]), torch.tensor([[1.0], [1e20], [3.0]])
    assert leave_one_block_out(torch.ones(1), k, v, 1)[1].item() == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_survives_a_long_prompt(dtype):
    ones = torch.ones(70_000, 1, dtype=dtype)  # more tokens than the largest float16
    outputs = leave_one_block_out(ones[0], ones, 3 * ones, 10)
    assert outputs.dtype == dtype
    assert (outputs == 3).all()


@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_gradients_match_recomputation(generator, scale):
    inputs = q, k, v = [x.requires_grad_() for x in draw(6, generator)]
    fast = torch.autograd.grad(leave_one_block_out(scale * q, k, v, [1, 2, 3]).sum(), inputs)
    slow = torch.autograd.grad(recompute(scale * q, k, v, [1, 2, 3]).sum(), inputs)
    torch.testing.assert_close(fast, slow)


@pytest.mark.parametrize("sizes", [1, [1, 2] * 100_000], ids=["equal", "uneven"])
def test_a_prompt_too_long_for_any_quadratic_method(sizes):
    v = torch.arange(300_000, dtype=torch.float64)[:, None]
    outputs = leave_one_block_out(v[0], v, v, sizes)
    assert outputs[0].item() == pytest.approx(v[1:].mean().item(), rel=1e-12)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"block_sizes": 4}, "block_sizes"),
        ({"block_sizes": 7}, "block_sizes"),
        ({"block_sizes": 0}, "block_sizes"),
        ({"block_sizes": 2.0}, "block_sizes"),
        ({"block_sizes": []}, "block_sizes"),
        ({"block_sizes": [2, 3]}, "block_sizes"),
        ({"block_sizes": [7, -1]}, "block_sizes"),
        ({"block_sizes": 6}, "keep_last"),
        ({"keep_last": -2}, "keep_last"),
        ({"keep_last": 6}, "keep_last"),
        ({"q": torch.ones(())}, "q must"),
        ({"q": torch.ones(3)}, "q has dimension"),
        ({"q": torch.ones(2).double()}, "dtype"),
        ({"q": torch.full((2,), 3e38)}, "overflow"),
        ({"k": torch.full((6, 2), math.nan)}, "k must be finite"),
        ({"v": torch.full((6, 2), math.inf)}, "v must be finite"),
        ({"v": torch.ones(5, 2)}, "v has 5"),
    ],
)
def test_bad_arguments_are_named(unchecked_shapes, change, named):
    good = {"q": torch.ones(2), "k": torch.ones(6, 2), "v": torch.ones(6, 2), "block_sizes": 2}
    with pytest.raises(ArgumentError, match=named):
        leave_one_block_out(**good | change)


@given(seeds, st.integers(1, 6), st.integers(1, 3), st.floats(0, 3))
def test_the_direct_bound_holds_for_a_layer_with_gates(generator, n_blocks, length, size):
    layer = Layer.random(2, hidden=2, generator=generator)
    layer = replace(layer, w_q=size * layer.w_q)
    x = on_sphere(200, (n_blocks + 1) * length, 2, generator=generator)
    other = torch.cat([on_sphere(200, length, 2, generator=generator), x[:, length:]], dim=1)
    m_q, m_k, m_v, m_1, m_2 = (
        torch.linalg.matrix_norm(w, 2).item()
        for w in (layer.w_q, layer.w_k, layer.w_v, layer.w_1, layer.w_2)
    )
    change = (layer(x) - layer(other))[:, -1].norm(dim=-1)
    assert change.max() <= loss_stability(n_blocks, m_q * m_k / math.sqrt(2), m_1 * m_2, m_v)


@given(seeds, st.floats(0, 20))
def test_the_output_moves_by_at_most_twice_the_larger_share(generator, size):
    k, v = (
        size * normal(2, 200, 5, 1, generator=generator),
        on_sphere(2, 200, 5, 1, generator=generator),
    )
    k[1, :, 2:], v[1, :, 2:] = k[0, :, 2:], v[0, :, 2:]
    q = k.new_ones(1, 1)
    before, after = softmax_attention(q, k, v).flatten(1)
    share = attention_weights(q, k)[..., 0, :2].sum(-1).amax(0)
    assert ((before - after).abs() <= 2 * share + 1e-14).all()


@pytest.mark.parametrize(("n_blocks", "length", "s"), [(1, 1, 0.0), (7, 3, 0.5), (500, 2, 3.0)])
def test_the_direct_bound_is_attained(n_blocks, length, s):
    k = -torch.ones((n_blocks + 1) * length, 1, dtype=torch.float64)
    k[:length] = 1
    q = k.new_full((1, 1), s)
    change = softmax_attention(q, k, 3 * k) - softmax_attention(q, k, -3 * k.abs())
    assert 0.5 * change.item() == pytest.approx(loss_stability(n_blocks, s, 0.5, 3.0), rel=1e-12)


def test_the_share_bound_at_extreme_sizes():
    assert block_share_bound(0, 1.0) == 1
    assert block_share_bound(10, 1e6) == 1
    assert block_share_bound(10**400, 200 * math.log(10)) == pytest.approx(0.5)


@pytest.mark.parametrize("name", ["n_blocks", "score_bound", "lipschitz", "value_bound"])
@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
def test_bad_constants_are_named(name, bad):
    good = {"n_blocks": 3, "score_bound": 1.0, "lipschitz": 1.0, "value_bound": 1.0}
    with pytest.raises(ArgumentError, match=name):
        loss_stability(**good | {name: bad})
