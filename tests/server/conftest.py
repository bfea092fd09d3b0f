import pytest
from serving import serve
from thinking import make_thinker
from tiny import add_first_token, load_oracle, make_checkpoint
from transformers import AutoTokenizer


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Its context outlasts any test."""
    return add_first_token(make_checkpoint(tmp_path_factory.mktemp("served"), max_position_embeddings=65536))


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return load_oracle(checkpoint)


@pytest.fixture(scope="session")
def server(checkpoint):
    flags = "--served-model-name Org/Tiny --chunked-prefill-size 16 --max-total-tokens 131072"
    with serve(checkpoint, "--dtype", "float32", "--enable-return-hidden-states", *flags.split()) as server:
        yield server


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    with serve(
        make_thinker(tmp_path_factory.mktemp("thinker")), "--dtype", "float32", "--max-total-tokens", "65536"
    ) as server:
        yield server
