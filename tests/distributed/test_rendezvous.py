"""Where ranks listen, and how long they wait for each other."""

import os
import shutil
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from ranks import free_address
from serving import wait_for

from radixlm.config import ServerArgs
from radixlm.distributed import ProcessGroup
from radixlm.distributed.heartbeat import abandon, free_abandoned
from radixlm.distributed.rendezvous import listen, meet
from radixlm.errors import StartupError
from radixlm.hardware import choose_device

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def settings(address=None, **others):
    return ServerArgs(model_path="any", tp_size=2, nnodes=2, dist_init_addr=address or free_address(), **others)


def meet_both(args, threads):
    second = threads.submit(meet, replace(args, node_rank=1), 1, None, lambda: None)
    return meet(args, 0, listen(args.dist_init_addr), lambda: None), second.result()


def test_a_rank_that_comes_and_cannot_be_connected_to_stops_the_start(monkeypatch):
    """As when a firewall opens only the port of --dist-init-addr."""
    monkeypatch.setattr("radixlm.distributed.rendezvous.STARTING_PATIENCE", 0.3)
    args = settings(rank_timeout=1)
    with ThreadPoolExecutor() as threads:
        threads.submit(meet, replace(args, node_rank=1), 1, None, lambda: None)
        with pytest.raises(StartupError, match="cannot reach each other"):
            ProcessGroup(args, 0, print).join(listen(args.dist_init_addr))


def test_a_backend_that_was_left_waiting_is_freed_once_its_peer_has_gone():
    with ThreadPoolExecutor() as threads:
        meetings = meet_both(settings(), threads)
        first, second = threads.map(lambda rank: meetings[rank].open_gloo("both", rank, 2), (0, 1))
    abandon(second, waiting := second.broadcast(torch.zeros(1), 0))
    alive = weakref.ref(second)
    del second
    free_abandoned()
    assert alive() is not None
    del first
    wait_for(waiting.is_completed, 30)
    free_abandoned()
    assert alive() is None


@pytest.mark.slow
def test_once_connected_a_rank_waits_for_longer_than_that():
    with ThreadPoolExecutor() as threads:
        meetings = [each._replace(patience=3) for each in meet_both(settings(), threads)]
        first, second = threads.map(lambda rank: meetings[rank].open_gloo("both", rank, 2), (0, 1))
    waiting = second.broadcast(received := torch.zeros(1), 0)
    time.sleep(3.5)
    first.broadcast(torch.ones(1), 0).wait()
    assert waiting.wait() and received.item() == 1


def test_machines_that_resolved_a_branch_to_different_commits_stop_the_start():
    args = settings(resolved_revisions={"org/model@main": "old"})
    with ThreadPoolExecutor() as threads:
        threads.submit(meet, replace(args, node_rank=1, resolved_revisions={"org/model@main": "new"}), 1, None, bool)
        with pytest.raises(StartupError, match="org/model@main is another commit"):
            meet(args, 0, listen(args.dist_init_addr), bool)


def test_ranks_on_one_machine_stay_on_loopback_whatever_interface_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with ThreadPoolExecutor() as threads:
        meetings = meet_both(settings(), threads)
        backends = list(threads.map(lambda rank: meetings[rank].open_gloo("both", rank, 2), (0, 1)))
    listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}
    assert len(backends) == 2 and listening == {"127.0.0.1"}


def test_too_few_gpus_are_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(StartupError, match=r"GPU 2 .* only 2 .* --tp-size"):
        choose_device(ServerArgs(model_path="any", device="cuda", base_gpu_id=2))


@pytest.mark.slow
def test_two_networks_meet_when_the_first_listens_on_all_its_addresses():
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    script = """
        ip link set lo up
        ip link add first type veth peer name second
        ip address add 192.0.2.1/24 dev first
        ip link set first up
        unshare --net sh -ec '
            until ip link set second up 2>/dev/null; do sleep 0.1; done
            ip link set lo up
            ip address add 192.0.2.2/24 dev second
            "$@" 1 192.0.2.1:5000' - "$@" &
        while [ "$(readlink /proc/$!/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
        ip link set second netns $!
        "$@" 0 0.0.0.0:5000
        wait $!
    """
    command = [*ISOLATED, "sh", "-ec", script, "-", sys.executable, __file__]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}).returncode == 0


def be_rank(rank, address):
    group = ProcessGroup(settings(address, node_rank=rank), rank, print)
    group.join(None if rank else listen(address))
    assert group.all_gather_values(rank, int) == [0, 1]
    assert group._rendezvous.host == f"192.0.2.{rank + 1}"  # which also keeps NCCL off loopback
    os._exit(0)


if __name__ == "__main__":
    be_rank(int(sys.argv[1]), sys.argv[2])
