import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from icl_companion.errors import InputError
from icl_companion.models.heads import capture_heads
from icl_companion.models.loading import load_model

GROUPED = {"num_key_value_heads": 2, "intermediate_size": 32}
TOKENS = torch.arange(40, 64).reshape(2, 12)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {}),
        ("mistral", {**GROUPED, "sliding_window": 5}),
    ],
)
def test_captured_heads_give_the_models_own_attention_weights(save_model, family, settings):
    folder = save_model(family, **settings)
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    expected = reference(TOKENS, output_attentions=True).attentions
    layers = capture_heads(load_model(folder).network, TOKENS)
    for heads, weights in zip(layers, expected, strict=True):
        torch.testing.assert_close(heads.weights(), weights)
        torch.testing.assert_close(weights @ heads.v, heads.output)


def test_padding_is_not_attended_to(tiny_model):
    padding = torch.ones_like(TOKENS)
    padding[0, :3] = 0
    for heads in capture_heads(tiny_model.network, TOKENS, attention_mask=padding):
        assert heads.weights()[0, :, -1, :3].sum() == 0
        assert heads.weights()[1, :, -1, :3].sum() > 0


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bloom", {}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
        ("gemma2", {**GROUPED, "head_dim": 8, "attn_logit_softcapping": 0.5}),
        ("bert", {"intermediate_size": 32}),
    ],
)
def test_a_family_that_cannot_be_captured_is_refused(save_model, family, settings):
    with pytest.raises(InputError, match="cannot be captured faithfully"):
        load_model(save_model(family, **settings))


def test_a_broken_folder_is_refused_by_cause(save_model, tmp_path):
    with pytest.raises(InputError, match=r"no config\.json"):
        load_model(str(tmp_path))
    folder = Path(save_model("gpt2"))
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot be loaded"):
        load_model(str(folder))
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        load_model(str(folder))


def test_a_model_too_large_for_memory_is_refused_before_loading(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_embd": 1200000}')
    with pytest.raises(InputError, match="GB of memory"):
        load_model(str(tmp_path))


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(InputError, match="custom code"):
        load_model(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_long_prompts_are_refused_and_special_tokens_stay_text(tiny_model):
    tiny_model.require_fits(2048, "The prompt")
    with pytest.raises(InputError, match="2,049 tokens"):
        tiny_model.require_fits(2049, "The prompt")
    assert len(tiny_model.encode("<|endoftext|>")) == len("<|endoftext|>")


FETCH = """
from icl_companion.models.hub import fetch
def read(name, **options):
    raise {error}("not cached")
fetch("someone/model", read)
"""


@pytest.mark.parametrize("error", ["OSError", "ValueError"])  # the second: only a tokenizer lacks
@pytest.mark.parametrize(
    ("hub", "cause"),
    [("empty", "no such model"), ("down", "could not be reached"), ("offline", "turned off")],
)
def test_a_model_that_cannot_be_had_names_the_cause(hub, cause, error, tmp_path):
    requests = []

    class EmptyHub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": str(int(hub == "offline")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if hub == "down":
            server.server_close()
        else:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [sys.executable, "-c", FETCH.format(error=error)]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        if hub != "down":
            server.shutdown()
    last_line = done.stderr.splitlines()[-1]
    assert "ModelUnavailableError" in last_line and cause in last_line
    assert bool(requests) == (hub == "empty")
