import pytest

from tests.launching.loopback_hub import LoopbackHub


@pytest.fixture
def hub():
    with LoopbackHub() as server:
        yield server
