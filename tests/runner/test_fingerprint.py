import shutil

import pytest
from small_book import REPOSITORY

from icl_companion.results import Results
from icl_companion.runner.fingerprint import fingerprint, why_stale
from icl_companion.runner.notebook import Notebook


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finished(job):
    return Results(parameters=job.values, provenance=fingerprint(job))


def job_with(code, cell="n: int = 1"):
    return Notebook("demo", ".py", f'# %% tags=["parameters"]\n{cell}\n# %%\n{code}\n').job()


def test_editing_the_kernels_outdates_their_users_and_no_others(tmp_path):
    shutil.copytree(REPOSITORY / "icl_companion", tmp_path / "icl_companion")
    stems = ("setting", "random_features", "lemma_1")
    jobs = {stem: Notebook.load(REPOSITORY / f"notebooks/{stem}.py").job() for stem in stems}
    recorded = {stem: finished(job) for stem, job in jobs.items()}
    with (tmp_path / "icl_companion/theory/kernels.py").open("a") as file:
        file.write("# edited\n")
    reasons = [why_stale(recorded[stem], jobs[stem]) for stem in stems]
    assert reasons == [None, None, "icl_companion/theory/kernels.py changed"]


@pytest.mark.parametrize(
    "code",
    [
        "import mine.first",
        "from mine import first as f",
        "%time x = 1\nfrom mine import (\n    first,\n)",
        "def later():\n    from mine.first import *",
    ],
)
def test_modules_are_followed_however_they_are_imported(tmp_path, code):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/first.py").write_text("from . import second\n")
    (tmp_path / "mine/second.py").write_bytes(b"x = 1\n")
    recorded = finished(job_with(code))
    (tmp_path / "mine/second.py").write_bytes(b"x = 1\r\n")
    assert why_stale(recorded, job_with(code)) is None
    (tmp_path / "mine/second.py").write_bytes(b"x = 2\n")
    assert why_stale(recorded, job_with(code)) == "mine/second.py changed"


@pytest.mark.parametrize(("value", "file"), [("a.csv", "a.csv"), (".", "weights.bin")])
def test_an_input_file_or_model_folder_counts_by_content(tmp_path, value, file):
    for name in ("config.json", file):
        (tmp_path / name).write_text("old")
    job = job_with("", f"source: str = {value!r}")
    recorded = finished(job)
    (tmp_path / file).write_text("new")
    assert why_stale(recorded, job) == "the file given as source changed"


def test_parameters_libraries_and_model_revisions_count(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    reference = tmp_path / "models--some--model/refs/main"
    reference.parent.mkdir(parents=True)
    reference.write_text("aaa")
    job = job_with("", 'model: str = "some/model"\nn: int = 1')
    recorded = finished(job)
    assert why_stale(recorded, job.notebook.job(overrides={"n": 2})) == "parameter n changed"
    reference.write_text("bbb")
    recorded.provenance["libraries"] = recorded.provenance["libraries"] | {"torch": "1.0"}
    assert why_stale(recorded, job) == "the version of torch, the revision of some/model changed"
