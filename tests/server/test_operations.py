"""A server as it would be deployed: set up from a file, with two keys, TLS and metrics."""

import ssl

import httpx
import pytest
import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from prometheus_client.parser import text_string_to_metric_families
from serving import KEY, serve, wait_for

from radixlm.cli import main

ADMIN = {"Authorization": "Bearer chief"}
PASSWORD = "sesame"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder with an authority, a certificate that it signed, and that certificate's encrypted key."""
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    key = serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None)
    encryption = serialization.BestAvailableEncryption(PASSWORD.encode())
    encrypted = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    (folder / "key").write_bytes(encrypted)
    leaf.cert_chain_pems[0].write_to_path(folder / "certificate")
    authority.cert_pem.write_to_path(folder / "authority")
    return folder


@pytest.fixture(scope="module")
def deployed(checkpoint, pem):
    settings = {
        "admin-api-key": "chief",
        "ssl-certfile": str(pem / "certificate"),
        "ssl-keyfile": str(pem / "key"),
        "ssl-keyfile-password": PASSWORD,
        "enable-metrics": True,
        "served-model-name": "tiny",
        "max-total-tokens": 131072,
    }
    (pem / "server.yaml").write_text(yaml.safe_dump(settings))
    authority = ssl.create_default_context(cafile=pem / "authority")
    with serve(checkpoint, "--config", pem / "server.yaml", authority=authority) as server:
        yield server


def test_it_speaks_https_only(deployed):
    assert f"at https://127.0.0.1:{deployed.port}" in deployed.log()
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{deployed.port}/health")
    with deployed.stream(text="Hi", sampling_params={"max_new_tokens": 3, "ignore_eos": True}) as events:
        assert len(list(events)[-1]["output_ids"]) == 3


def test_the_keys_are_required_and_never_shown(deployed):
    assert deployed.http.post("/flush_cache").status_code == 403
    assert deployed.http.post("/flush_cache", headers=ADMIN).status_code == 200
    shown = deployed.http.get("/server_info").raise_for_status().text + deployed.log()
    assert not any(secret in shown for secret in (KEY, "chief", PASSWORD))


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics", headers={"Authorization": ""}).text)
    samples = [sample for family in families for sample in family.samples if sample.labels.get("le", "+Inf") == "+Inf"]
    samples = [sample for sample in samples if sample.name != "sglang:http_responses_total"]
    assert {sample.labels["model_name"] for sample in samples} == {"tiny"}
    return {sample.name.removeprefix("sglang:"): sample.value for sample in samples}


def test_metrics_add_up_to_the_replies(deployed):
    before = scrape(deployed)
    body = {"text": "A prompt long enough to be cached", "sampling_params": {"max_new_tokens": 9, "ignore_eos": True}}
    with deployed.stream(**body) as events:
        replies = [list(events)[-1], deployed.generate(**body)]
    replies.append(deployed.generate(text="Hi", sampling_params={"regex": "[ab]{3}"}))
    after = scrape(deployed)
    added = {name: after[name] - before[name] for name in after}
    num_prompt, num_cached, num_new = (
        sum(reply["meta_info"][f"{kind}_tokens"] for reply in replies) for kind in ("prompt", "cached", "completion")
    )
    expected = {
        "prompt_tokens_total": num_prompt,
        "cached_tokens_total": num_cached,
        "generation_tokens_total": num_new,
        "num_requests_total": 3,
        "num_so_requests_total": 1,
        "num_aborted_requests_total": 0,
        "inter_token_latency_seconds_bucket": num_new - 3,
    }
    assert {name: added[name] for name in expected} == expected
    stages = "queue_time", "time_to_first_token", "e2e_request_latency"
    assert [added[f"{stage}_seconds_count"] for stage in stages] == [3] * 3
    queued, first, whole = (added[f"{stage}_seconds_sum"] for stage in stages)
    assert 0 < queued < first < whole
    assert 0 < after["cache_hit_rate"] < 1


def test_gauges_follow_a_request_until_its_client_goes(deployed):
    before = scrape(deployed)
    with deployed.stream(text="Hi", sampling_params={"max_new_tokens": None, "ignore_eos": True}):
        during = scrape(deployed)
    assert (during["num_running_reqs"], during["num_queue_reqs"]) == (1, 0)
    assert during["token_usage"] == during["num_used_tokens"] / 131072 > 0
    wait_for(lambda: deployed.num_requests() == 0, seconds=20)
    after = scrape(deployed)
    assert after["num_aborted_requests_total"] == before["num_aborted_requests_total"] + 1
    assert after["num_running_reqs"] == after["num_used_tokens"] == after["gen_throughput"] == 0


def test_metrics_that_are_off_name_their_flag(server):
    response = server.http.get("/metrics")
    assert (response.status_code, "--enable-metrics" in response.json()["message"]) == (404, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile key", "need --ssl-certfile"),
        ("--ssl-certfile missing", "No such file"),
        ("--ssl-certfile certificate", "its own key"),
        ("--ssl-certfile certificate --ssl-keyfile key", "needs --ssl-keyfile-password"),
        (f"--ssl-certfile authority --ssl-keyfile key --ssl-keyfile-password {PASSWORD}", "mismatch"),
    ],
)
def test_a_bad_certificate_stops_the_start(pem, monkeypatch, flags, message):
    monkeypatch.chdir(pem)
    with pytest.raises(SystemExit, match=message):
        main(["serve", "any", "--port", "0", *flags.split()])
