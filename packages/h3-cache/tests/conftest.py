import pytest

from h3_kit import host


@pytest.fixture(scope="session")
def cached():
    node = host.pack_node("h3-cache", "H3PacksCache")
    return lambda model, **settings: node.execute(model=model, **settings).result[0]
