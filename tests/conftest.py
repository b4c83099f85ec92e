import shutil

import jaxtyping
import pytest
import torch
from hypothesis import HealthCheck, settings
from small_book import Book

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def unchecked_shapes():
    """Turns off the tests' shape checking, to see the errors that users get."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


AWKWARD_NAME = "my {book} é"  # spaces, braces and a non-ASCII letter, in every test


@pytest.fixture
def book(tmp_path):
    return Book(tmp_path / AWKWARD_NAME).create()


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    book = Book(tmp_path_factory.mktemp("built") / AWKWARD_NAME).create()
    book.command("build")
    book.command("publish")
    return book


@pytest.fixture
def built(built_once, tmp_path):
    """A private copy of the small book, built and published."""
    return Book(shutil.copytree(built_once.root, tmp_path / AWKWARD_NAME))
