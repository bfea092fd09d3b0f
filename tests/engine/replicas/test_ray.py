"""A real Ray cluster. Ray looks for the internet and for clouds, so all of it runs where there is only loopback.

`make test-slow` installs Ray in the folder `ray` of the virtual environment; RADIXLM_RAY may name another.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

FOLDER = os.environ.get("RADIXLM_RAY", str(Path(sys.prefix, "ray")))
# Namespaces of its own: a network with nothing but loopback, and processes that all end with the first.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HF_HUB_OFFLINE": "1"}


@pytest.mark.slow
def test_replicas_and_their_ranks_on_a_cluster(tiny_llama):
    path = os.pathsep.join([*sys.path, FOLDER])
    if not any(Path(folder, "ray", "actor.py").exists() for folder in path.split(os.pathsep)):
        pytest.skip("Ray is not installed")
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    command = [*ISOLATED, "sh", "-ec", 'ip link set lo up; "$@"', "-", sys.executable, __file__, tiny_llama]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with tempfile.TemporaryDirectory() as home:  # with a path that is short enough for sockets
        own = {"PYTHONPATH": path, "HOME": home, "RAY_TMPDIR": home}
        assert subprocess.run(command, env=inherited | QUIET | own).returncode == 0


def run_on_cluster(model):
    import psutil
    from ray.cluster_utils import Cluster
    from replicated import FLAGS, PROMPTS, assert_same_as_alone
    from serving import is_gone, serve, wait_for

    def find(module):
        return [each for each in psutil.process_iter(["cmdline"]) if module in (each.info["cmdline"] or ())]

    node = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    os.environ["RAY_ADDRESS"] = cluster.address
    with serve(model, *FLAGS, "--use-ray", "--tp-size=2", "--nnodes=2", wait=False, has_children=False) as server:
        wait_for(lambda: "fired up" in server.log() or server.process.poll() is not None)
        assert server.health() == 200
        assert_same_as_alone(server, model)
        call = {"input_ids": PROMPTS, "sampling_params": {"temperature": 0, "max_new_tokens": 4}}
        expected = [each["output_ids"] for each in server.generate(**call)]
        loops, ranks = find("radixlm.engine.core"), find("radixlm.engine.ranks")
        assert (len(loops), len(ranks)) == (2, 2)
        loops[0].parent().kill()  # its actor
        assert [each["output_ids"] for each in server.generate(**call)] == expected
        wait_for(lambda: "is lost" in server.log() and len(server.http.get("/get_load").json()) == 2)
        for rank in 0, 1:
            assert [each["output_ids"] for each in server.generate(**call, data_parallel_rank=rank)] == expected
        everyone = loops + ranks + find("radixlm.engine.core") + find("radixlm.engine.ranks")
        server.process.kill()
        wait_for(lambda: all(map(is_gone, everyone)))
    cluster.shutdown()


if __name__ == "__main__":
    run_on_cluster(sys.argv[1])
