import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from icl_companion.theory.attention import softmax_attention, uniform_attention
from icl_companion.theory.sampling import normal
from icl_companion.theory.transformer import Layer, Transformer, make_prompt
from icl_companion.theory.validation import ArgumentError


@given(st.integers(1, 6), st.integers(0, 4), st.integers(0, 10), st.integers(0, 999))
def test_attention_matches_torch_when_queries_are_the_last_positions(queries, extra, prefix, seed):
    generator, keys = torch.Generator().manual_seed(seed), queries + extra
    prefix = min(prefix, keys)
    q, k = normal(2, 1, queries, 3, generator=generator), normal(4, keys, 3, generator=generator)
    v = normal(keys, 5, generator=generator)
    allowed = [[j <= i + extra or j < prefix for j in range(keys)] for i in range(queries)]
    expanded = [z.expand(2, 4, -1, -1) for z in (q, k, v)]
    expected = scaled_dot_product_attention(*expanded, attn_mask=torch.tensor(allowed))
    torch.testing.assert_close(softmax_attention(q, k, v, causal=True, prefix=prefix), expected)


def test_uniform_attention_is_a_running_mean(generator):
    q, k, v = normal(3, 5, 2, generator=generator)
    expected = v.cumsum(0) / torch.arange(1, 6).unsqueeze(-1)
    torch.testing.assert_close(uniform_attention(q, k, v, causal=True), expected)
    expected[:3] = v[:3].mean(0)
    torch.testing.assert_close(uniform_attention(q, k, v, causal=True, prefix=3), expected)


def literal_layer(layer, x, sees):
    """Eq. 1 and 2, one token and one head at a time."""
    outputs = []
    for i in range(len(x)):
        columns = torch.stack([x[j] for j in range(len(x)) if sees(i, j)], dim=1)
        heads = [
            w_v @ columns @ ((w_k @ columns).T @ (w_q @ x[i]) / len(w_k) ** 0.5).softmax(0)
            for w_q, w_k, w_v in zip(layer.w_q, layer.w_k, layer.w_v, strict=True)
        ]
        outputs.append(layer.w_2 @ (layer.w_1 @ torch.cat(heads) + layer.b_1).relu() + layer.b_2)
    return torch.stack(outputs)


@pytest.mark.parametrize("skip_scale", [None, 0.5])
@pytest.mark.parametrize(
    ("mask", "sees"),
    [
        ("full", lambda i, j: True),
        ("causal", lambda i, j: j <= i),
        ("prefix", lambda i, j: j <= i or j < 4),
    ],
)
def test_a_batched_stack_matches_the_equations(generator, mask, sees, skip_scale):
    layers = [Layer.random(6, heads=2, head_dim=4, generator=generator) for _ in range(2)]
    prompts = normal(3, 6, 6, generator=generator)
    outputs = Transformer(layers, skip_scale)(prompts, mask, prefix=4)
    for x, output in zip(prompts, outputs, strict=True):
        for layer in layers:
            branch = literal_layer(layer, x, sees)
            x = branch if skip_scale is None else x + skip_scale * branch
        torch.testing.assert_close(output, x, rtol=0, atol=1e-12)


def test_random_weights_keep_the_size_of_their_input(generator):
    layer = Layer.random(100, heads=2, head_dim=25, hidden=400, generator=generator)
    for w in (layer.w_q, layer.w_k, layer.w_v, layer.w_1, layer.w_2):
        # The variance of an output, when the inputs are independent with variance 1.
        assert w.square().sum(-1).mean() == pytest.approx(1, abs=4.5 * (2 / w.numel()) ** 0.5)
    assert layer.b_1.std() == pytest.approx(0.1, rel=4.5 / (2 * 400) ** 0.5)


def test_a_prompt_keeps_its_blocks_in_order():
    tokens = torch.arange(6.0).reshape(3, 2, 1)
    assert make_prompt(tokens[:2], tokens[2]).flatten().tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(3, 4)}, "q has dimension 4"),
        ({"v": torch.ones(2, 2)}, "v has 2"),
        ({"k": torch.full((3, 2), torch.nan)}, "k must be finite"),
        ({"v": torch.full((3, 2), -torch.inf)}, "v must be finite"),
        ({"v": torch.tensor([[0.0], [torch.inf], [1.0]])}, "v must be finite"),
        ({"v": torch.tensor([[0.0], [-torch.inf], [1.0]])}, "v must be finite"),
        ({"q": torch.ones(4, 2), "causal": True}, "more tokens"),
        ({"prefix": 1}, "needs causal"),
        ({"prefix": 4, "causal": True}, "prefix must lie"),
    ],
)
def test_bad_arguments_are_named(unchecked_shapes, change, message):
    with pytest.raises(ArgumentError, match=message):
        softmax_attention(**dict.fromkeys("qkv", torch.ones(3, 2)) | change)
