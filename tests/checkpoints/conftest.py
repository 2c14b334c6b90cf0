import pytest

from tests.tiny import tiny_hf


@pytest.fixture(scope="session")
def upstream(shared_data):
    return shared_data / "checkpoints"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_hf(tmp_path_factory.mktemp("llama"))
