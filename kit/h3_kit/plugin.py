"""The pytest plugin of the workspace: the host, the miniature, the pretend card, and the marks `gpu` and `card`."""

from collections.abc import Iterator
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
_ON_THE_CARD = "runs on the pretend card: tests/test_card.py starts `pytest --card` for it"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--card", action="store_true", help="start ComfyUI on the pretend card, and run the tests for it")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a real CUDA device, as it is about a kernel or a time")
    config.addinivalue_line("markers", "card: needs a CUDA device, and the pretend card will do")
    if config.option.card:
        config.option.markexpr = config.option.markexpr or "card"
        pretend.install()
    torch.set_num_threads(1)  # the tests run side by side, and torch's threads spin when they share a core
    try:
        host.boot()
    except host.UsageError as error:
        raise pytest.UsageError(error) from None


def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector:
    # A pack's root has an `__init__.py` for ComfyUI, which pytest would take for a package and import.
    return pytest.Dir.from_parent(parent, path=path)


def pytest_itemcollected(item: pytest.Item) -> None:
    if "card" in getattr(item, "fixturenames", ()):
        item.add_marker("card")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and (item.config.option.card or not torch.cuda.is_available()):
        pytest.skip("needs a real CUDA device")
    if item.get_closest_marker("card") and not torch.cuda.is_available():
        pytest.skip(_ON_THE_CARD)


@pytest.fixture
def card(request: pytest.FixtureRequest) -> pretend.Card:
    """The pretend card with no model on it, for a test that sets its size or makes it run out."""
    import comfy.model_management

    if not request.config.option.card:
        pytest.skip(_ON_THE_CARD)
    with torch.inference_mode():  # as under the server: outside it the host cannot move weights
        comfy.model_management.unload_all_models()
    return pretend.install()


@pytest.fixture(scope="session")
def model() -> Any:
    """The miniature. Shared between tests, so patch clones only."""
    return weights.load(miniature.checkpoint())


@pytest.fixture
def shown() -> Iterator[list[str]]:
    """Every text that the packs log, summaries included, in order."""
    with summaries.collected() as texts:
        yield texts
