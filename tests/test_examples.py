"""Holds the manual's API reference and its own-process page to the code."""

import dataclasses
import importlib
import inspect
import math
import re
import shlex
import shutil

import pytest
import torch
from models.conftest import save_model  # noqa: F401 (a fixture)
from small_book import REPOSITORY, Book

from icl_companion import results
from icl_companion.models.hub import DEFAULT_MODEL

API, OWN_PROCESS = (
    (REPOSITORY / f"book/manual/{stem}.md").read_text(encoding="utf-8")
    for stem in ("api", "own_process")
)


def code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)


def sections(page, level):
    """Each heading of this level, with the text under it."""
    parts = re.split(rf"^{'#' * level} (.+)\n", page, flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def execute(code):
    scope = {}
    exec(code, scope)
    return scope


GROUPS = sections(API, 2)
ENTRIES = [
    (module.strip("`"), entry)
    for group in GROUPS.values()
    for module, text in sections(group, 3).items()
    for term in re.findall(r"^(.+)\n: ", text, re.M)
    for entry in re.findall(r"`(.+?)`", term)
]
NOTEBOOK = "\n".join(code_blocks(OWN_PROCESS))


def example(group):
    (code,) = code_blocks(GROUPS[group])
    return execute(code)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


@pytest.mark.parametrize(("module", "entry"), ENTRIES, ids=[e.split("(")[0] for _, e in ENTRIES])
def test_an_entry_matches_the_code(module, entry):
    owner = module = importlib.import_module(f"icl_companion.{module}")
    name, called, written = entry.partition("(")
    if "." in name:
        class_name, name = name.split(".")
        owner = getattr(module, class_name)
    if called:
        stub = eval(f"lambda {written[:-1]}: None", {"torch": torch, **vars(module)})
        assert parameters(getattr(owner, name)) == parameters(stub)
    elif not hasattr(owner, name):
        assert name in [field.name for field in dataclasses.fields(owner)]


def test_the_fixed_functions_and_all_that_the_manual_imports_are_listed():
    listed = {(module, re.match(r"\w+", entry)[0]) for module, entry in ENTRIES}
    needed = {
        ("theory.kernels", "prf_attention"),
        ("theory.kernels", "taylor_attention"),
        ("theory.stability", "leave_one_block_out"),
        ("theory.bounds", "markov_certificate"),
    }
    imports = re.compile(r"^from icl_companion\.([\w.]+) import (\([^)]+\)|.+)", re.M)
    for page in REPOSITORY.glob("book/*/*.md"):
        for module, names in imports.findall(page.read_text(encoding="utf-8")):
            needed |= {(module, name) for name in re.findall(r"\w+", names)}
    modules = {module for module, _ in listed}
    assert all(pair in listed or ".".join(pair) in modules for pair in needed), needed - listed


def test_every_example_is_run_below_and_fits_the_page():
    assert len(code_blocks(API)) == len(GROUPS) == 8
    assert max(map(len, "".join(code_blocks(API + OWN_PROCESS)).splitlines())) <= 88


@pytest.mark.parametrize(
    "group", ["Transformers and their dual models", "Stability", "Kernel error and depth"]
)
def test_an_example_that_asserts_its_own_result(group):
    assert "\nassert " in GROUPS[group]
    example(group)


def test_the_attention_example():
    errors = example("Attention and its approximations")["errors"]
    assert 0 < errors["Taylor"] < errors["random features"] < errors["uniform"]


def test_the_process_example():
    scope = example("Processes, discrepancy and bounds on risk")
    assert scope["risk"].tolist() == pytest.approx([0.1] * 5)
    assert ((scope["risk"] < scope["certificate"]) & (scope["certificate"] < 0.5)).all()


def test_the_pretrained_example(save_model, tmp_path, monkeypatch):  # noqa: F811
    shutil.copytree(save_model("gpt2"), tmp_path / DEFAULT_MODEL)  # a folder is tried first
    monkeypatch.chdir(tmp_path)
    scope = example("Pretrained models")
    assert scope["lm"].revision == "a local folder"
    assert scope["found"].prompt.text.count("Input:") == 3


def test_the_recording_example():
    recorded = example("Recording results")["record"].results
    assert recorded.values["last_mean"].samples == 1600
    assert [check.passed for check in recorded.checks] == [True]
    assert list(recorded.figures) == ["means"]


def test_the_reading_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="cannot be read"):
        example("Reading results")
    (folder := tmp_path / "runs/first").mkdir(parents=True)
    values, checks = {"x": results.Value(2, (1, 3))}, [results.Check("small", 2, "<", 1, False)]
    results.write(results.Results(values=values, checks=checks), folder)
    assert example("Reading results")["failed"] == ["small"]
    assert capsys.readouterr().out == "x 2 (1, 3)\n"


@pytest.fixture(scope="module")
def dialogue():
    return execute(NOTEBOOK)


def by_hand(path, echo, rare, delta):
    """One prompt's risk, discrepancy and bounds, from the theorems and without the package."""
    n = len(path)
    ones = [rare, rare] + [echo * z + (1 - echo) * rare for z in path[:-1]]  # P(kind 1)
    *earlier, guess = (int(2 * sum(path[:t]) > t) for t in range(n + 1))
    emp, disc = sum(z != guess for z in path) / n, abs(ones[-1] - sum(ones[:-1]) / n)
    online = sum((g != z) + (g != guess) for g, z in zip(earlier, path, strict=True)) / n
    exits = [path[t] != guess for t in range(2, n) if path[t - 2 : t] == path[-2:]]
    m, data_only = len(exits), 1
    if m:
        data_only = sum(exits) / m + math.sqrt(math.log(4 * 14 * m * (m + 1) / delta) / (2 * m))
    return {
        "risk": abs(guess - ones[-1]),
        "emp": emp,
        "disc": disc,
        "prequential": online + disc + math.sqrt(math.log(1 / delta) / (2 * n)),
        "finite_alphabet": emp + disc + math.sqrt(math.log(2 / delta) / (2 * n)),
        "data_only": min(data_only, 1),
    }


def test_the_dialogue_agrees_with_a_computation_by_hand(dialogue):
    found = dialogue | dialogue["valid"]
    for row, path in enumerate(found["states"].tolist()):
        for name, expected in by_hand(path, found["echo"], found["rare"], found["delta"]).items():
            assert found[name][row].item() == pytest.approx(expected, abs=1e-12), name
    assert [check.passed for check in found["record"].results.checks] == [True] * 4


def test_the_dialogue_is_drawn_as_described(dialogue):
    states, echo, rare = dialogue["states"], dialogue["echo"], dialogue["rare"]
    chance = rare**2 + (1 - rare) ** 2
    for lag, expected in (1, chance), (2, echo + (1 - echo) * chance):
        agree = (states[:, lag:] == states[:, :-lag]).double().mean(-1)  # one for each prompt
        assert abs(agree.mean() - expected) <= 4.6 * agree.std() / math.sqrt(len(agree))


def test_without_an_echo_only_the_last_check_fails():
    record = execute(NOTEBOOK.replace("echo: float = 0.8", "echo: float = 0.0"))["record"]
    assert [check.passed for check in record.results.checks] == [True, True, True, False]


def test_the_dialogue_runs_as_a_notebook(tmp_path):
    book = Book(tmp_path)
    book.write("dialogue.py", NOTEBOOK)
    (line,) = code_blocks(OWN_PROCESS, "bash")
    book.command(*shlex.split(line)[1:])
    found = results.read(tmp_path / "runs/dialogue")
    assert found.parameters["n_blocks"] == 300
    assert [check.passed for check in found.checks] == [True] * 4
