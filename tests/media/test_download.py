"""Every URL here names a mock that the test starts on the loopback."""

import ssl
import threading
import time
from types import SimpleNamespace

import pytest
from seeing import as_file, mock_site, noise, read_media

from radixlm.media import MediaError, download
from radixlm.media.sources import MediaAccess, MediaReader

PNG = as_file(noise(0, 8, 8))


def test_which_addresses_are_public():
    private = "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 255.255.255.255"
    private += " :: ::1 fe80::1%1 fd00::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"
    assert not any(map(download.is_public, private.split()))
    assert all(map(download.is_public, ["93.184.216.34", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34", "2a00::1"]))


def test_every_hop_is_checked():
    with (
        mock_site({"/a": PNG}) as other,
        mock_site({"/a": PNG, "/in": "a", "/out": f"{other.url}/a", "/loop": "/loop"}) as site,
    ):
        assert read_media(f"{site.url}/in", hosts=(site.host,)).data == PNG
        for url in f"{site.url}/out", f"{other.url}/a", f"http://localhost:{other.server_port}/a":
            with pytest.raises(MediaError, match="not public"):
                read_media(url, hosts=(site.host,))
        assert not other.seen
        assert read_media(f"{site.url}/out", hosts=("127.0.0.1",)).data == PNG
        for url, problem in (
            (f"{site.url}/loop", "redirects"),
            (f"{site.url}/b", "404"),
            (f"ftp://{site.host}/a", "http"),
        ):
            with pytest.raises(MediaError, match=problem):
                read_media(url, hosts=(site.host,))


def test_downloads_are_bounded():
    release = threading.Event()

    def endless(prefix, chunk, pause):
        def route(handler):
            handler.wfile.write(prefix)
            while not release.wait(pause):
                handler.wfile.write(chunk)

        return route

    ok = b"HTTP/1.0 200 OK\r\n"
    routes = {"/large": endless(ok + b"\r\n", bytes(1 << 16), 0), "/silent": endless(b"", b"", 1)}
    routes |= {"/body": endless(ok + b"\r\n", b"x", 0.01), "/header": endless(ok + b"X: ", b"x", 0.01)}
    with mock_site(routes) as site:
        for path in routes:
            downloader = download.Downloader(lambda *_: True, *(30, 30) if path == "/large" else (0.1, 0.2))
            with pytest.raises(MediaError, match="larger than" if path == "/large" else "too long"):
                downloader.download(site.url + path, 1 << 20)
        release.set()
    with pytest.raises(MediaError, match="in all"):
        read_media(PNG, max_bytes=len(PNG) - 1)


def test_only_a_clients_downloads_share_a_deadline(monkeypatch):
    with mock_site({"/a": PNG}) as site:
        remote, local = (
            MediaReader(MediaAccess(30, (site.host,), is_unlimited=flag), 1 << 20) for flag in (False, True)
        )
        monkeypatch.setattr(download, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
        assert local.read(f"{site.url}/a", "image", is_alone=False).data == PNG
        with pytest.raises(MediaError, match="too long"):
            remote.read(f"{site.url}/a", "image", is_alone=False)


def test_https_checks_the_certificate(monkeypatch):
    authority, tls = pytest.importorskip("trustme").CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with mock_site({"/a": PNG}, tls) as site:
        with pytest.raises(MediaError, match="SSLCertVerificationError"):
            read_media(f"{site.url}/a", hosts=(site.host,))
        authority.configure_trust(trusting := ssl.create_default_context())
        monkeypatch.setattr(download, "_create_tls_context", lambda: trusting)
        assert read_media(f"{site.url}/a", hosts=(site.host,)).data == PNG
