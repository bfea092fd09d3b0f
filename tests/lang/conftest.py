import pytest
from serving import KEY, serve
from tiny import make_checkpoint
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

import radixlm as sgl


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """Its tokenizer adds a first token, which its chat template also writes."""
    folder = make_checkpoint(tmp_path_factory.mktemp("programs"), max_position_embeddings=4096)
    backend = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    backend.post_processor = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 256)])
    backend.save(str(folder / "tokenizer.json"))
    return folder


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
