import datetime
import ipaddress
import ssl
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rorqual.core.errors import RequestError, StartupError
from rorqual.images import fetching
from rorqual.images.decoding import MAX_FILE_BYTES
from rorqual.images.fetching import Downloads, Hosts
from tests.pictures import picture_host


@pytest.fixture
def allowed():
    with picture_host() as server:
        yield server


@pytest.fixture
def other():
    with picture_host() as server:
        server.pages["/a"] = b"private"
        yield server


@pytest.fixture
def get(allowed):
    return lambda path: Downloads(Hosts([allowed.host])).get(allowed.url + path)


def test_what_a_host_stands_for():
    hosts = Hosts(["Img.example", "*.cdn.example", "store.example:9000", "[::1]:81"])
    named = [("img.example", 80), ("img.example", 443), ("a.b.cdn.example", 443), ("::1", 81)]
    assert all(hosts.allow(*each) for each in [*named, ("store.example", 9000)])
    assert not any(
        hosts.allow(host, port)
        for host, port in [
            ("img.example", 8080),
            ("a.img.example", 80),
            ("img.example.other.example", 80),
            ("cdn.example", 80),
            ("mycdn.example", 80),
            ("store.example", 443),
        ]
    )
    for entry in ("*", "", "https://img.example", "img.example/pictures", "a.example,b.example"):
        with pytest.raises(StartupError, match="image-host takes a host"):
            Hosts([entry])


def test_no_host_is_allowed_by_default(other):
    with pytest.raises(RequestError, match=f"not fetched from {other.host}.*--image-host"):
        Downloads(Hosts()).get(other.url + "/a")
    assert not other.seen


def test_a_url_is_fetched_once_for_a_request_and_past_any_proxy(allowed, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    allowed.pages["/caf%C3%A9%20x.png?sig=a%2Fb&c=d"] = b"file"
    downloads = Downloads(Hosts([allowed.host]))
    url = f"{allowed.url}/café x.png?sig=a%2Fb&c=d#top"
    assert downloads.get(url) == downloads.get(url) == b"file"
    assert (len(allowed.seen), other.seen) == (1, [])


def test_redirects_stay_among_the_allowed_hosts(allowed, other, get, tmp_path):
    (local := tmp_path / "a.png").write_bytes(b"private")
    allowed.pages |= {"/1": "2", "/2": f"{allowed.url}/3", "/3": "/4", "/4": b"file", "/0": "/1"}
    assert get("/1") == b"file"
    with pytest.raises(RequestError, match="over 3 redirects"):
        get("/0")
    for location, complaint in {
        f"{other.url}/a": "not fetched from",
        f"//{other.host}/a": "not fetched from",
        f"http://{allowed.host}@{other.host}/a": "without a user name",
        f"http://{allowed.host}\\@{other.host}/a": "without a user name",
        local.as_uri(): "must be data:, or http",
        "http://127.0.0.1:port/": "malformed",
    }.items():
        allowed.pages["/away"] = location
        with pytest.raises(RequestError, match=complaint):
            get("/away")
    assert not other.seen


def test_a_failure_is_named_without_the_servers_words(allowed, get):
    def cut_short(handler):
        handler.head(200, {"Content-Length": 100})
        handler.wfile.write(b"half")

    allowed.pages |= {"/cut": cut_short, "/other": lambda h: h.wfile.write(b"a secret\r\n\r\n")}
    for path, complaint in {"/none": "answered 404", "/cut": "broke off", "/other": "malf"}.items():
        with pytest.raises(RequestError, match=complaint) as caught:
            get(path)
        assert "secret" not in str(caught.value)


def test_sizes_are_bounded(allowed, get, monkeypatch):
    def endless(handler):
        handler.head(200, {})
        while True:
            handler.wfile.write(bytes(1 << 16))

    allowed.pages["/endless"] = endless
    allowed.pages["/declared"] = lambda h: h.head(200, {"Content-Length": MAX_FILE_BYTES + 1})
    for path in allowed.pages:
        with pytest.raises(RequestError, match="too large"):
            get(path)

    monkeypatch.setattr(fetching, "MAX_TOTAL_BYTES", 15)
    allowed.pages |= {"/a": bytes(10), "/b": bytes(10)}
    downloads = Downloads(Hosts([allowed.host]))
    downloads.get(allowed.url + "/a")
    with pytest.raises(RequestError, match="come to over"):
        downloads.get(allowed.url + "/b")


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nSlow: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_an_answer_that_trickles_is_cut_off(allowed, get, monkeypatch, start):
    def trickle(handler):
        handler.wfile.write(start)
        while True:
            handler.wfile.write(b"x")
            time.sleep(0.02)

    monkeypatch.setattr(fetching, "SECONDS", 0.2)
    allowed.pages["/slow"] = trickle
    with pytest.raises(RequestError, match=r"took over 0\.2 seconds"):
        get("/slow")


def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (file := tmp_path / "own.pem").write_bytes(
        builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(file)
    with picture_host(tls) as server:
        server.pages["/a"] = b"file"
        hosts = Hosts([server.host])
        with pytest.raises(RequestError, match="certificate verify failed"):
            Downloads(hosts).get(server.url + "/a")
        monkeypatch.setenv("SSL_CERT_FILE", str(file))
        assert Downloads(hosts).get(server.url + "/a") == b"file"
