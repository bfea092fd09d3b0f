import gc
import logging
import os
from collections import Counter

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported, which importing transformers may do


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Workers take whole files in this order: the long ones first, so that none is left alone with one at the end."""
    if hasattr(config, "workerinput"):
        slow = {item.path for item in items if item.get_closest_marker("slow") or item.path.stem == "check_install"}
        counts = Counter(item.path for item in items)
        items.sort(key=lambda item: (item.path not in slow, -counts[item.path], item.path))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Every `Engine` collects garbage as it shuts down, which would otherwise walk all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def default_log_level():
    """An earlier test's `Engine` leaves its own behind."""
    logging.getLogger("radixlm").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tiny import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
