from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from icl_companion.theory.dual import head_dual, layer_dual
from icl_companion.theory.features import draw_directions, positive_features
from icl_companion.theory.kernels import prf_attention
from icl_companion.theory.sampling import normal
from icl_companion.theory.transformer import Layer
from icl_companion.theory.validation import ArgumentError


@given(st.integers(1, 3), st.integers(0, 7), st.floats(1e-6, 1e6), st.integers(0, 999))
def test_one_step_equals_the_layer(heads, n_training, eta, seed):
    generator = torch.Generator().manual_seed(seed)
    layer = Layer.random(6, heads=heads, generator=generator)
    x = normal(2, 7, 6, generator=generator)
    omega = draw_directions(5, 6 // heads, generator=generator)
    exact = layer_dual(layer, x, n_training)
    random = layer_dual(layer, x, n_training, partial(positive_features, omega=omega))
    outputs = layer(x), layer(x, attention=partial(prf_attention, omega=omega))
    for dual, output in zip((exact, random), outputs, strict=True):
        prediction = dual.predict(dual.step(eta)).sum(-2)
        torch.testing.assert_close(prediction, output[:, -1], rtol=0, atol=1e-12)


def test_a_case_worked_by_hand():
    phi_k, labels = torch.tensor([[1.0, 0.0], [1.0, 2.0]]), torch.tensor([[8.0], [4.0]])
    dual = head_dual(torch.ones(2), phi_k, labels, 1, bias=torch.tensor([10.0]))
    assert dual.normaliser == 4
    assert dual.w_0.tolist() == [[1, 2]]
    assert dual.loss(dual.w_0, eta=0.5) == -8 * (1 + 10) / (0.5 * 4)
    with torch.no_grad():
        assert dual.step(eta=0.5).tolist() == [[3, 2]]
    with pytest.raises(ArgumentError, match="eta"):
        dual.step(eta=0)
    with pytest.raises(ArgumentError, match="n_training"):
        head_dual(torch.ones(2), phi_k, labels, 3)


def test_dtype_and_device_follow_the_input(generator):
    layer = Layer.random(4, heads=2, generator=generator, dtype=torch.float32)
    x = normal(5, 4, generator=generator, dtype=torch.float32)
    with torch.device("meta"):  # a tensor made without a device would land here, and clash
        dual = layer_dual(layer, x, 3)
        prediction, output = dual.predict(dual.step(1.0)).sum(-2), layer(x)[-1]
    assert prediction.dtype == torch.float32
    torch.testing.assert_close(prediction, output)
