import pytest
from serving import KEY, serve
from tiny import add_first_token, make_checkpoint
from transformers import AutoTokenizer

import radixlm as sgl


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    return add_first_token(make_checkpoint(tmp_path_factory.mktemp("programs"), max_position_embeddings=4096))


@pytest.fixture(scope="package")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


@pytest.fixture(scope="package")
def server(checkpoint):
    with serve(checkpoint, "--dtype", "float32", "--max-total-tokens", "32768") as server:
        yield server


@pytest.fixture(scope="package")
def endpoint(server):
    return sgl.RuntimeEndpoint(server.url, api_key=KEY)


@pytest.fixture
def run():
    """Runs one expression as a program."""

    @sgl.function
    def program(s, expr):
        s += expr

    return lambda expr, backend, **settings: program.run(expr, backend=backend, **settings)
