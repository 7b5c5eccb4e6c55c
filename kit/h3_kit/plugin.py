"""The pytest plugin of the workspace: the host, the miniature, the pretend card, and the marks `gpu` and `card`."""

import gc
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import hypothesis
import pytest
import torch

from . import card as pretend
from . import host, miniature, summaries, weights

pytest.register_assert_rewrite("h3_kit.survival", "h3_kit.cache_survival")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a real CUDA device, as it is about a kernel or a time")
    config.addinivalue_line("markers", "card: needs a CUDA device, and the pretend card will do")
    torch.set_num_threads(1)  # the tests run side by side, and torch's threads spin when they share a core
    gc.disable()  # until all is imported
    try:
        # xdist's controller runs no test, and its workers start only when it is ready.
        if config.getoption("numprocesses", None):
            host.locate()
        else:
            host.boot()
    except host.UsageError as error:
        raise pytest.UsageError(error) from None


def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    # A pack's root has an `__init__.py` for ComfyUI, which pytest would take for a package and import.
    return pytest.Dir.from_parent(parent, path=path) if (path / "pyproject.toml").exists() else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A model is made for one device. With a parameter, a shared fixture is made again for the tests on the card."""
    if "card" in metafunc.fixturenames or metafunc.definition.get_closest_marker("card"):
        fixtures = {name: defined[-1] for name, defined in metafunc._arg2fixturedefs.items()}
        if shared := [name for name, each in fixtures.items() if each.scope != "function" and not each.params]:
            metafunc.parametrize(shared, [("card",) * len(shared)], indirect=True, ids=["card"])


def pytest_itemcollected(item: pytest.Item) -> None:
    if "card" in getattr(item, "fixturenames", ()):
        item.add_marker("card")


def pytest_collection_finish(session: pytest.Session) -> None:
    if session.items and not session.config.option.collectonly:
        host.prompt_server()
        _set_aside_what_lives()
    gc.enable()


def _set_aside_what_lives() -> None:
    """Each collection of garbage would walk all that was imported or cached, which takes longer than most tests do."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, object, object]:
    needs_a_device = item.get_closest_marker("card") and not torch.cuda.is_available()
    with pretend.plugged_in() if needs_a_device or "card" in getattr(item, "fixturenames", ()) else nullcontext():
        result = yield
    if nextitem and nextitem.path != item.path:  # The file's own fixtures have ended, so none of them is kept for good.
        _set_aside_what_lives()
    return result


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a real CUDA device")


@pytest.fixture
def card() -> pretend.Card:
    """The pretend card with no model on it, for a test that sets its size or makes it run out."""
    return pretend.CARD


@pytest.fixture(scope="session")
def trained() -> Any:
    """The miniature. Shared between tests, so patch clones only."""
    return weights.load(miniature.checkpoint())


@pytest.fixture(scope="session")
def model(trained: Any) -> Any:
    """The miniature, unless a file or a class of tests defines a cheaper one."""
    return trained


@pytest.fixture(scope="session")
def shallow() -> Any:
    """For a test that needs no meaningful clip. Shared between tests, so patch clones only."""
    return weights.shallow()


@pytest.fixture
def shown() -> Iterator[list[str]]:
    """Every text that the packs log, summaries included, in order."""
    with summaries.collected() as texts:
        yield texts
