from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from icl_companion.theory.dual import DualProblem, effective_ffn
from icl_companion.theory.features import draw_directions, positive_features
from icl_companion.theory.kernels import prf_attention
from icl_companion.theory.pipeline import causal_stage, dual_pipeline, prefix_stage, printed_stage
from icl_companion.theory.sampling import normal
from icl_companion.theory.transformer import Layer, Transformer
from icl_companion.theory.validation import ArgumentError

tensor = partial(torch.tensor, dtype=torch.float64)
assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-11)


def random_stack(generator, depth=2, heads=2, skip_scale=None):
    layers = [Layer.random(6, heads=heads, generator=generator) for _ in range(depth)]
    return Transformer(layers, skip_scale)


def doubling_layer():
    """The chapter's example: uniform attention on scalars, then 2 ReLU(h)."""
    zero, one = tensor([[0]]), tensor([[1]])
    return Layer(zero[None], zero[None], one[None], one, zero[0], 2 * one, zero[0])


@given(
    seed=st.integers(0, 1000),
    heads=st.integers(1, 3),
    prefix=st.integers(1, 4),
    query_length=st.integers(0, 3),
    mask=st.sampled_from(["causal", "prefix", "full"]),
    eta=st.sampled_from([1e-6, 1.0, 1e6]),
    skip_scale=st.sampled_from([None, 0.25]),
)
def test_pipeline_equals_the_transformer(seed, heads, prefix, query_length, mask, eta, skip_scale):
    generator = torch.Generator().manual_seed(seed)
    stack = random_stack(generator, 3, heads, skip_scale)
    x = normal(2, prefix + query_length, 6, generator=generator) / 2
    dual = dual_pipeline(stack, x, mask, prefix=prefix, eta=eta)
    assert_close(dual, stack.states(x, mask, prefix=prefix))


@pytest.mark.parametrize("mask", ["causal", "prefix"])
def test_with_random_features_it_is_the_random_feature_transformer(mask, generator):
    stack, x = random_stack(generator), normal(7, 6, generator=generator)
    omega = draw_directions(8, 3, generator=generator)
    features = partial(positive_features, omega=omega)
    result = dual_pipeline(stack, x, mask, prefix=4, feature_map=features)[-1]
    assert_close(result, stack(x, mask, prefix=4, attention=partial(prf_attention, omega=omega)))
    assert (result - stack(x, mask, prefix=4)).abs().max() > 1e-3


@pytest.mark.parametrize("mask", ["causal", "prefix"])
def test_every_token_depends_on_the_gradient(mask, generator, monkeypatch):
    stack, x = random_stack(generator, depth=1), normal(7, 6, generator=generator)
    monkeypatch.setattr(DualProblem, "gradient", lambda self, eta: torch.zeros_like(self.w_0))
    difference = dual_pipeline(stack, x, mask, prefix=4)[-1] - stack(x, mask, prefix=4)
    assert difference.norm(dim=-1).min() > 1e-2


def test_float32_stays_float32(generator):
    stack = Transformer([Layer.random(6, generator=generator, dtype=torch.float32)])
    x = normal(5, 6, generator=generator, dtype=torch.float32) / 2
    torch.testing.assert_close(dual_pipeline(stack, x)[-1], stack(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("query", "printed", "w_f_once"), [(2, 8, 4), (-10, 0, 0)])
def test_the_chapters_counterexamples_to_eq_12(query, printed, w_f_once):
    layer, x = doubling_layer(), tensor([[1], [3], [query]])
    stack = Transformer([layer])
    assert_close(dual_pipeline(stack, x, "prefix", prefix=2)[-1][:2], tensor([[4], [4]]))
    assert_close(dual_pipeline(stack, x, "causal")[-1][:2], tensor([[2], [4]]))
    assert_close(printed_stage(layer, x, 2), tensor([[printed]] * 2))
    assert_close(printed_stage(layer, x, 2, w_f_once=True), tensor([[w_f_once]] * 2))


def test_printed_stage_applies_the_querys_matrix_twice(generator):
    layer, x = Layer.random(6, heads=2, generator=generator), normal(7, 6, generator=generator)
    q, k, v = layer.project(x)
    attend = torch.nn.functional.scaled_dot_product_attention
    w_f, bias = effective_ffn(layer, attend(q[:, -1:], k, v).flatten())
    h = torch.cat(list(attend(q[:, :4], k[:, :4], v[:, :4])), dim=-1)
    assert_close(printed_stage(layer, x, 4), h @ w_f.T @ w_f.T + bias)
    assert_close(printed_stage(layer, x, 4, w_f_once=True), h @ w_f.T + bias)


def test_bad_arguments_are_named(generator):
    ones, first_is_zero = torch.ones(3, 2), torch.tensor([[0.0, 0], [1, 1], [1, 1]])
    for n_training in (0, 4):
        with pytest.raises(ArgumentError, match="n_training"):
            prefix_stage(ones, ones, ones, n_training)
    with pytest.raises(ArgumentError, match="eta"):
        causal_stage(ones, ones, ones, eta=0.0)
    for stage in (causal_stage, partial(prefix_stage, n_training=2)):
        with pytest.raises(ArgumentError, match="D_j"):
            stage(first_is_zero, ones, ones)
    x = normal(3, 6, generator=generator)
    with pytest.raises(ArgumentError, match="prefix"):
        dual_pipeline(random_stack(generator), x, "prefix", prefix=4)
    with pytest.raises(ArgumentError, match="square"):
        printed_stage(Layer.random(6, head_dim=2, generator=generator), x, 2)
