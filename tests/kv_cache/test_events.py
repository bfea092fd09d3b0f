"""KV events: a subscriber that applies them knows what the cache holds."""

import hashlib
import random
import socket
import struct
from contextlib import contextmanager
from types import SimpleNamespace

import msgspec
import pytest
import zmq
from fake_device import Rig
from harness import random_tokens
from ranks import free_address

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.config.kv_events import KVEventsConfig, for_replica
from radixlm.errors import StartupError
from radixlm.kv_cache import CacheGroup
from radixlm.kv_cache.events import EventsConnector
from radixlm.scheduler import SchedulerLimits


def hash_blocks(tokens, size):
    """As routers do that hash a prompt for themselves."""
    digest, hashes = b"", []
    for end in range(size, len(tokens) + 1, size):
        digest = hashlib.sha256(digest + struct.pack(f"<{size}I", *tokens[end - size : end])).digest()
        hashes.append(int.from_bytes(digest[:8], signed=True))
    return hashes


class Index:
    """A strict router: by medium and hash, the tokens up to the block's end."""

    def __init__(self):
        self.blocks, self.kinds = {}, set()

    def apply(self, batch):
        for kind, *fields in msgspec.msgpack.decode(batch)[1]:
            self.kinds.add(kind)
            if kind == "BlockStored":
                hashes, parent, tokens, size, _, medium = fields
                before = () if parent is None else self.blocks[medium, parent]
                assert hashes == hash_blocks([*before, *tokens], size)[len(before) // size :]
                for count, block in enumerate(hashes, 1):
                    assert (medium, block) not in self.blocks
                    self.blocks[medium, block] = (*before, *tokens[: count * size])
            elif kind == "BlockRemoved":
                for block in fields[0]:
                    del self.blocks[fields[1], block]
            else:
                self.blocks.clear()

    def list_prefixes(self, medium):
        return {tokens for (own, _), tokens in self.blocks.items() if own == medium}


def list_prefixes(cache):
    found, stack = set(), [((), node) for (namespace, _), node in cache.tree.root.children.items() if namespace != "x"]
    while stack:
        before, node = stack.pop()
        tokens = (*before, *memoryview(node.key).cast("i"))
        found |= {tokens[:end] for end in range(len(before) + cache.page_size, len(tokens) + 1, cache.page_size)}
        stack += [(tokens, child) for child in node.children.values()]
    return {tokens for tokens in found if min(tokens) >= 0}


@pytest.mark.parametrize("page_size", [1, 4])
def test_the_events_mirror_both_tiers(page_size):
    rng, index = random.Random(page_size), Index()
    rig = Rig([CacheGroup(48 // page_size)], page_size, SchedulerLimits(3, 8, 0), host_ratio=2, eagerness=1)
    tiers = {"GPU": rig.scheduler.caches[0], "CPU_PINNED": rig.host_tiers[0]}
    events = EventsConnector([*tiers.values()], SimpleNamespace(rank=0, send=index.apply), lambda salt: salt != "x")
    rig.scheduler.connectors.append(events)
    stems = [[rng.randrange(2) for _ in range(20)] for _ in range(4)]
    stems[0][9] = -1  # a picture
    for step in range(200):
        if len(rig.scheduler.sequences) < 3:
            salt = rng.choice(["", "", "x", "another RoPE row"])
            rig.add(rng.choice(stems)[: rng.randint(1, 20)], rng.randint(1, 5), cache_salt=salt)
        if step % 60 == 59:
            rig.scheduler.retract_all() if step > 100 else None
            rig.scheduler.flush()
        rig.step()
        events.poll()
        assert all(index.list_prefixes(medium) == list_prefixes(cache) for medium, cache in tiers.items())
    assert len(index.kinds) == 3


@contextmanager
def connect(kind, address):
    with zmq.Context() as context, context.socket(kind) as client:
        client.rcvtimeo, client.linger = 30_000, 0
        client.connect(address)
        yield client


def test_a_subscriber_follows_an_engine_and_can_ask_for_what_it_missed(tiny_llama):
    live, replay = (f"tcp://{free_address()}" for _ in range(2))
    config = {"publisher": "zmq", "endpoint": live, "bind": True, "replay_endpoint": replay, "topic": "kv"}
    settings = {"kv_events_config": config, "page_size": 4, "max_total_tokens": 64, "max_running_requests": 2}
    index, prompt, params = Index(), random_tokens(0, 42), {"max_new_tokens": 1}
    with Engine(model_path=str(tiny_llama), **settings) as engine, connect(zmq.SUB, live) as subscriber:
        described = engine.get_server_info()["kv_events"]
        assert f"tcp://{described['endpoint_host']}:{described['endpoint_port_base']}" == live
        assert (described["block_size"], described["topic"], described["dp_size"]) == (4, "kv", 1)
        subscriber.subscribe("kv")
        while not subscriber.poll(50):  # until the subscription has arrived
            engine.flush_cache()
        engine.generate(input_ids=prompt[::-1], sampling_params=params, cache_salt="private")
        engine.generate(input_ids=prompt, sampling_params=params)
        while not index.blocks:
            _, last, batch = subscriber.recv_multipart()
            index.apply(batch)
        assert list(index.blocks) == [("GPU", block) for block in hash_blocks(prompt, 4)]

        with connect(zmq.DEALER, replay) as dealer:
            dealer.send(b"not a request")
            dealer.send_multipart([b"", bytes(8)])
            answers = [dealer.recv_multipart() for _ in range(int.from_bytes(last) + 2)]
        assert [int.from_bytes(number, signed=True) for _, number, _ in answers] == [*range(len(answers) - 1), -1]
        assert answers[-2][2] == batch
        engine.shutdown()
        index.apply(subscriber.recv_multipart()[2])
        assert not index.blocks


def test_a_taken_port_stops_the_start(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="--kv-events-config"):
        endpoint = "tcp://{}:{}".format(*taken.getsockname())
        Engine(model_path=str(tiny_llama), kv_events_config={"publisher": "zmq", "endpoint": endpoint, "bind": True})


@pytest.mark.parametrize(
    ("endpoint", "third", "binds"),
    [
        ("null", "tcp://127.0.0.1:5559", True),
        ('"tcp://*:6000"', "tcp://*:6002", True),
        ('"tcp://[fd00::1]:6000"', "tcp://[fd00::1]:6002", False),
        ('"ipc://events"', "ipc://events_dp2", True),
    ],
)
def test_each_replica_has_its_own_endpoint(endpoint, third, binds):
    config = KVEventsConfig.parse(for_replica(f'{{"publisher": "zmq", "endpoint": {endpoint}}}', 2))
    assert (config.find_endpoints(config.first_rank)[0], config.binds) == (third, binds)


@pytest.mark.parametrize("config", [{"publisher": "nats"}, {"endpoint": "5557"}, {"topics": "kv"}, {"hwm": -1}])
def test_a_bad_config_is_named(config):
    with pytest.raises(StartupError, match=next(iter(config))):
        ServerArgs(model_path="any", kv_events_config=config)
