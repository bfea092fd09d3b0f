"""A server as it would be deployed: set up from a file, with two keys and TLS."""

import ssl

import httpx
import pytest
import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from serving import KEY, serve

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
