"""A prefill engine and a decode engine in this process, which meet on loopback ports of their own."""

import itertools
import random
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
from drafting import make_pair
from safetensors.torch import load_file, save_file
from serving import wait_for
from tiny import make_checkpoint

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.disaggregation.local_server import SWEEP_SECONDS
from radixlm.engine.frontend.bootstrap import check_peer
from radixlm.errors import EngineError, RequestError, StartupError
from radixlm.worker.host_shards import HostShards

SETTINGS = {"dtype": "float32", "max_total_tokens": 256, "max_running_requests": 4, "chunked_prefill_size": 32}
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
ROOMS = itertools.count(step=100)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def prompt(seed, count=50):
    return random.Random(seed).choices(range(256), k=count)


class Pair:
    def __init__(self, prefill, decode, port, tiers):
        self.prefill, self.decode, self.port, self._tiers = prefill, decode, port, tiers

    def fields(self, **others):
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.port, "bootstrap_room": next(ROOMS), **others}

    def generate(self, **call):
        """As the router does: the same call to both."""
        call |= self.fields()
        with ThreadPoolExecutor() as threads:
            first = threads.submit(self.prefill.generate, **call)
            return self.decode.generate(**call), first.result()

    def count_pinned(self):
        return [sum(pool.num_pages - pool.num_available for pool in tier.pools) for tier in self._tiers]

    def wait_until_free(self):
        wait_for(lambda: self.count_pinned() == [0, 0] and not any(tier.tree.locked for tier in self._tiers), 20)


@contextmanager
def start_pair(folder, prefill=None, **settings):
    port = free_port()
    settings = {"model_path": str(folder), "disaggregation_bootstrap_port": port, **SETTINGS, **settings}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("radixlm.worker.host_shards.PIECE_BYTES", 10_000)
        with (
            Engine(disaggregation_mode="prefill", **settings | (prefill or {})) as first,
            Engine(disaggregation_mode="decode", **settings) as second,
        ):
            tiers = [each._frontend._transport._core.scheduler.connectors[0].tiers[0] for each in (first, second)]
            yield Pair(first, second, port, tiers)


@pytest.fixture(scope="module")
def pair(tiny_llama):
    with start_pair(tiny_llama, page_size=4, disaggregation_timeout=60) as pair:
        yield pair


def assert_same(found, expected):
    assert found["output_ids"] == expected["output_ids"]
    for key in "input_token_logprobs", "output_token_logprobs":
        values, wanted = ([value for value, *_ in reply["meta_info"].get(key, ())] for reply in (found, expected))
        assert values == pytest.approx(wanted, abs=1e-3)


def test_the_decode_server_gets_the_prompt_and_its_logprobs(pair):
    call = {"input_ids": prompt(0), "sampling_params": GREEDY, "return_logprob": True, "logprob_start_len": 3}
    reply, first = pair.generate(**call)
    assert reply["meta_info"]["cached_tokens"] == 48 and len(reply["meta_info"]["input_token_logprobs"]) == 47
    assert first["output_ids"] == reply["output_ids"][:1] and first["meta_info"]["input_token_logprobs"] == []
    assert_same(reply, pair.prefill.generate(**call, cache_salt="alone"))
    pair.wait_until_free()


def test_a_crowd_that_overflows_the_decode_servers_pools_gets_its_own_outputs(tiny_llama):
    """With samples, shared prefixes, a grammar and prompts shorter than a page."""
    prompts = [prompt(i % 3, 30)[: 7 * i] + prompt(i + 9, 1 + 5 * i) for i in range(12)]
    params = [GREEDY | {"n": 2, "temperature": 1, "sampling_seed": i} for i in range(12)]
    params[5]["regex"] = "[a-z]{3}x"
    call = {"input_ids": prompts, "sampling_params": params, "return_logprob": True}
    with start_pair(tiny_llama, {"hicache_ratio": 8}, page_size=4, hicache_ratio=0.7) as pair:
        replies, _ = pair.generate(**call)
        for index, (reply, alone) in enumerate(
            zip(replies, pair.prefill.generate(**call, cache_salt="x"), strict=True)
        ):
            assert_same(reply, alone)
            assert reply["meta_info"]["cached_tokens"] == (len(prompts[index // 2]) - 1) // 4 * 4
        pair.wait_until_free()


@pytest.mark.slow
def test_windows_are_handed_over(tmp_path):
    with start_pair(make_checkpoint(tmp_path, "gemma2", sliding_window=11), page_size=2) as pair:
        for count in 60, 90, 64:  # each begins like the others
            call = {"input_ids": prompt(0, count), "sampling_params": GREEDY, "return_logprob": True}
            reply, _ = pair.generate(**call)
            assert reply["meta_info"]["cached_tokens"] == count - 2
            assert_same(reply, pair.prefill.generate(**call, cache_salt=str(count)))
        pair.wait_until_free()


@pytest.mark.slow
@pytest.mark.parametrize(("ratios", "num_cached"), [((0.1, 2), 24), ((2, 0.1), 0)])
def test_what_a_host_tier_cannot_hold_is_computed_by_the_decode_server(ratios, num_cached, tiny_llama):
    with start_pair(tiny_llama, {"hicache_ratio": ratios[0]}, page_size=4, hicache_ratio=ratios[1]) as pair:
        call = {"input_ids": prompt(0), "sampling_params": GREEDY, "return_logprob": True}
        reply, _ = pair.generate(**call)
        assert reply["meta_info"]["cached_tokens"] == num_cached
        assert_same(reply, pair.prefill.generate(**call, cache_salt="alone"))
        pair.wait_until_free()


def test_a_room_delivers_only_its_own_prompt(pair):
    fields = pair.fields(sampling_params=GREEDY)
    pair.prefill.generate(input_ids=prompt(1), **fields)
    with pytest.raises(RequestError, match="in use"):
        pair.prefill.generate(input_ids=prompt(2), **fields)
    for other in {"input_ids": prompt(2)}, {"input_ids": prompt(1), "cache_salt": "other"}:
        with pytest.raises(EngineError, match="another prompt"):
            pair.decode.generate(**other, **fields)
    assert pair.decode.generate(input_ids=prompt(1), **fields)["meta_info"]["cached_tokens"] == 48
    pair.wait_until_free()


def test_an_abort_ends_the_wait(pair):
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(pair.decode.generate, input_ids=prompt(3), **pair.fields(rid="lonely"))
        wait_for(lambda: len(pair.decode._frontend._transport._core.pending), 20)
        pair.decode.abort_request("lonely")
        assert reply.result(20)["meta_info"]["finish_reason"]["type"] == "abort"
    pair.wait_until_free()


def test_a_peer_that_never_comes_times_out_and_frees_its_pages(tiny_llama):
    with start_pair(tiny_llama, disaggregation_timeout=1) as pair:
        pair.prefill.generate(input_ids=prompt(4), **pair.fields())
        wait_for(lambda: pair.count_pinned()[0], 20)
        with pytest.raises(EngineError, match="said nothing"):
            pair.decode.generate(input_ids=prompt(5), **pair.fields())
        pair.wait_until_free()
        with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(EngineError, match=r"said nothing|lost"):
            pair.decode.generate(input_ids=prompt(5), **pair.fields(bootstrap_port=silent.getsockname()[1]))
        pair.prefill.shutdown()
        with pytest.raises(EngineError, match="cannot be reached, or was lost"):
            pair.decode.generate(input_ids=prompt(5), **pair.fields())
        pair.wait_until_free()
        assert pair.decode.generate(input_ids=prompt(5), sampling_params=GREEDY)["output_ids"]


def test_a_transfer_that_outlasts_the_timeout_does_not_fail_the_prompts_behind_it(tiny_llama, monkeypatch):
    skipped, read = [], HostShards.read

    def read_slowly(*given):
        if not skipped:
            skipped.append(1000)
            time.sleep(3 * SWEEP_SECONDS)
        return read(*given)

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    for module in "local_server", "prefill_connection", "prefill":
        monkeypatch.setattr(f"radixlm.disaggregation.{module}.time", clock)
    monkeypatch.setattr(HostShards, "read", read_slowly)
    with start_pair(tiny_llama, page_size=1, disaggregation_timeout=60) as pair:
        call = {"input_ids": [prompt(0), prompt(1)], "sampling_params": GREEDY, **pair.fields()}
        pair.prefill.generate(**call)
        assert [reply["meta_info"]["cached_tokens"] for reply in pair.decode.generate(**call)] == [49, 49]
        pair.wait_until_free()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "flag"),
    [
        ({"page_size": 2}, "--page-size"),
        ({"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}, "--enable-lora"),
    ],
)
def test_servers_that_differ_do_not_pair(tiny_llama, own, flag):
    with start_pair(tiny_llama, own, page_size=4) as pair, pytest.raises(EngineError, match=flag):
        pair.generate(input_ids=prompt(0))


@pytest.mark.slow
def test_an_assistant_may_be_on_the_decode_server_alone(tmp_path):
    folder, assistant = make_pair(tmp_path, "assistant", "gemma4")
    with start_pair(folder, dict.fromkeys(assistant), **assistant) as pair:
        assert pair.generate(input_ids=prompt(0), sampling_params=GREEDY)[0]["meta_info"]["cached_tokens"] >= 48


@pytest.mark.slow
def test_context_lengths_may_differ_with_transformers_layers(tiny_llama):
    with start_pair(tiny_llama, {"context_length": 99}, model_impl="transformers") as pair:
        assert pair.generate(input_ids=prompt(0), sampling_params=GREEDY)[0]["meta_info"]["cached_tokens"] >= 48


def test_servers_pair_only_while_their_weights_are_equal(tiny_llama, tmp_path):
    """Settings that do not shape the pages may differ."""
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    weights = load_file(tiny_llama / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"][3, 5] += 1
    save_file(weights, tmp_path / "model.safetensors")
    own = {"model_path": str(tmp_path), "max_running_requests": 2, "context_length": 99, "speculative_algorithm": None}
    with start_pair(tiny_llama, own, served_model_name="m", page_size=4, speculative_algorithm="NGRAM") as pair:
        call = {"input_ids": prompt(0), "sampling_params": GREEDY}
        with pytest.raises(EngineError, match="weights differ"):
            pair.generate(**call)
        for engine in pair.prefill, pair.decode:
            assert engine.update_weights_from_disk(str(tmp_path))[0]
        assert pair.generate(**call)[0]["meta_info"]["cached_tokens"] == 48


def test_every_port_is_on_loopback_and_a_taken_one_stops_the_start(pair, tiny_llama):
    pair.generate(input_ids=prompt(6), sampling_params=GREEDY)
    listening = [c.laddr for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    assert pair.port in {port for _, port in listening} and {host for host, _ in listening} == {"127.0.0.1"}
    settings = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": pair.port, **SETTINGS}
    with pytest.raises(StartupError, match=str(pair.port)):
        Engine(model_path=str(tiny_llama), **settings)


def test_only_loopback_and_listed_hosts_are_named():
    """Nothing is connected to here."""
    allowed = ("Prefill.example", "192.0.2.7:9000", "[2001:db8::1]:9000")
    accepted = {
        "localhost": "127.0.0.1",
        "127.0.0.2": "127.0.0.2",
        "[::1]": "::1",
        "prefill.EXAMPLE": "prefill.example",
    }
    accepted |= {"192.0.2.7": "192.0.2.7", "[2001:db8::1]": "2001:db8::1"}
    assert {host: check_peer(host, 9000, allowed) for host in accepted} == accepted
    for host in (
        *("192.0.2.7", "192.0.2.7:9000", "2001:db8::1", "192.0.2.8", "0.0.0.0", "::", "", "::1%1", "127.1", None),
        *("127.0.0.1.example", "localhost.example", "prefill.example.example", "127.0.0.1\0.example"),
    ):
        with pytest.raises(RequestError, match="bootstrap_host"):
            check_peer(host, 9001, allowed)


@pytest.mark.parametrize(
    "fields",
    [
        {"bootstrap_room": None},
        {"bootstrap_room": -1},
        {"bootstrap_room": 2**64},
        {"bootstrap_room": [1, 1]},
        {"bootstrap_room": [1, 2, 3]},
        {"bootstrap_room": []},
        {"bootstrap_port": 65536},
        {"bootstrap_host": None},
        {"bootstrap_host": ""},
    ],
)
def test_bad_fields_are_named(pair, fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        pair.decode.generate(input_ids=[[1], [2]], **pair.fields() | fields)


@pytest.mark.parametrize("other", [{"dp_size": 2}, {"disaggregation_host": "0.0.0.0"}])
def test_flags_that_do_not_go_with_it_are_refused(other):
    with pytest.raises(StartupError, match=next(iter(other)).replace("_", "-")):
        ServerArgs(model_path="any", disaggregation_mode="decode", **other)


@pytest.mark.slow
def test_an_adapter_is_known_by_its_files_and_not_by_its_name(tiny_llama, tmp_path):
    pytest.importorskip("peft")
    from adapting import make_adapter

    for seed in range(2):
        make_adapter(tiny_llama, tmp_path / str(seed), seed)
    first, second = (str(tmp_path / str(seed)) for seed in range(2))
    with start_pair(tiny_llama, {"lora_paths": {"a": first, "b": first}}, lora_paths={"b": second, "a": first}) as pair:
        call = {"input_ids": prompt(0), "sampling_params": GREEDY}
        assert pair.generate(**call, lora_path="a")[0]["meta_info"]["cached_tokens"] >= 48
        with pytest.raises(EngineError, match="other weights"):
            pair.generate(**call, lora_path="b")
