import logging
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported, which importing transformers may do


@pytest.fixture(autouse=True)
def default_log_level():
    """An earlier test's `Engine` leaves its own behind."""
    logging.getLogger("radixlm").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tiny import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
