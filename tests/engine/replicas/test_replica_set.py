"""Starting, restarting and closing, with transports that start no process."""

import subprocess
import sys
from unittest.mock import MagicMock

import pytest
from harness import request
from serving import wait_for

from radixlm import cgroups
from radixlm.config import ServerArgs
from radixlm.engine.frontend.engine_client import EngineClient
from radixlm.engine.replicas import local_launcher, replica_set
from radixlm.engine.replicas.replica_set import ReplicaSet
from radixlm.errors import EngineError, StartupError
from radixlm.hardware import measure_host_memory
from radixlm.types import EngineInfo, Finish, Output

ARGS = ServerArgs(model_path="model", dp_size=2)


class Link:
    """Answers with its own number. Without a pool it cannot start."""

    def __init__(self, number, pool):
        self.number, self.pool, self.is_closed = number, pool, False

    def start(self, tokenizer, sink):
        if not self.pool:
            raise StartupError("no memory")
        self.sink = sink
        return EngineInfo("llama", [], 256, 8, [], {}, 512, self.pool, self.pool, {}, {})

    def send(self, commands):
        self.sink.dispatch([Output(each.rid, [self.number], "", finish=Finish("length")) for each in commands])

    def close(self):
        self.is_closed = True


def make_fleet(*pools):
    links = []

    def launch(rank):
        links.append(Link(len(links), pools[len(links)]))
        return links[-1]

    transport = ReplicaSet(ARGS, launch)
    return transport, EngineClient(transport.send), links


def ask(router, rank):
    try:
        return router.submit("job", [request(0, [1], replica=rank)]).take()[0][1].token_ids
    except EngineError:
        return None


def test_a_replica_is_restarted_until_it_is_as_good_as_promised(monkeypatch):
    monkeypatch.setattr(replica_set, "FIRST_DELAY", 0.001)
    transport, router, links = make_fleet(200, 100, 0, 99, 100)
    ready = transport.start(None, router)
    assert (ready.max_length, ready.num_pool_tokens, ask(router, 0)) == (100, 300, [0])
    links[0].sink.stop("killed")
    assert wait_for(lambda: ask(router, 0)) == [4]
    links[0].sink.stop("the same news, late")
    assert (ask(router, 0), ask(router, 1)) == ([4], [1])
    assert [link.is_closed for link in links] == [True, False, True, True, False]
    transport.close()
    assert all(link.is_closed for link in links)


def test_if_one_cannot_start_none_is_left():
    transport, router, links = make_fleet(100, 0)
    with pytest.raises(StartupError, match="replica 1: no memory"):
        transport.start(None, router)
    assert [link.is_closed for link in links] == [True, True]


def test_replicas_divide_the_machine(monkeypatch):
    monkeypatch.setattr(local_launcher, "count_cores", lambda: 8)
    monkeypatch.setattr(local_launcher, "CoreProcess", lambda args, launch: (args, launch.keywords["environment"]))
    machine = local_launcher.LocalLauncher(ServerArgs(model_path="model", dp_size=3, base_gpu_id=2))
    launched = [machine.launch(rank) for rank in range(3)]
    assert [(args.base_gpu_id, env["OMP_NUM_THREADS"]) for args, env in launched] == [(2, "3"), (3, "3"), (4, "2")]
    _, whole = measure_host_memory()
    monkeypatch.setenv(cgroups.SHARE_VARIABLE, launched[0][1][cgroups.SHARE_VARIABLE])
    assert measure_host_memory()[1] == pytest.approx(whole / 3)


def test_replicas_on_one_gpu_need_a_bound_on_their_pools():
    with pytest.raises(StartupError, match="--max-total-tokens"):
        local_launcher.LocalLauncher(ServerArgs(model_path="model", dp_size=2, device="cuda:0"))


def test_one_replica_loads_none_of_this():
    code = """
import sys
from radixlm.config import ServerArgs
from radixlm.engine.replicas import open_transport
assert open_transport(ServerArgs(model_path="model"), lambda args: "single") == "single"
assert not [name for name in sys.modules if name.startswith("radixlm.engine.replicas.")]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_ray_cluster_that_missed_this_nodes_gpu_stops_the_start(monkeypatch):
    ray = MagicMock(**{"cluster_resources.return_value": {"CPU": 4}, "available_resources.return_value": {"CPU": 4}})
    for name in "ray", "ray.exceptions", "ray.util.placement_group", "ray.util.scheduling_strategies":
        monkeypatch.setitem(sys.modules, name, ray)
    monkeypatch.setattr("radixlm.config.gpus.SIGNS", [__file__])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    from radixlm.engine.replicas.ray_launcher import RayLauncher

    with pytest.raises(StartupError, match="Ray found no GPU"):
        RayLauncher(ServerArgs(model_path="model", use_ray=True))
    RayLauncher(ServerArgs(model_path="model", use_ray=True, device="cpu"))
