import pytest
from tiny import make_checkpoint


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
