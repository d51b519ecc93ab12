import pytest
from starlette.datastructures import Headers

from rorqual.core.errors import StartupError
from rorqual.server.auth.checks import KeyAuth, KeylessAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.server.errors import HttpError


def status(auth, headers, path="/v1/models"):
    try:
        auth.admit(path, Headers(headers))
    except HttpError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"authorization": "Bearer right"}, 200),
        ({"authorization": "bearer  right "}, 200),
        ({"x-api-key": "right"}, 200),
        ({"authorization": "Bearer placeholder", "x-api-key": "right"}, 200),
        ({"x-api-key": "right", "host": "llm.example", "origin": "https://app.example"}, 200),
        ({}, 401),
        ({"authorization": "Bearer"}, 401),
        ({"authorization": "right"}, 401),
        ({"authorization": "Basic right"}, 401),
        ({"x-api-key": "Right"}, 401),
        ({"x-api-key": "rïght"}, 401),
    ],
    ids=str,
)
def test_a_key_comes_in_either_header(headers, expected):
    assert status(KeyAuth(Keyring(["right"])), headers) == expected


@pytest.mark.parametrize(
    ("host", "on_loopback", "networked"),
    [
        ("127.0.0.1:8000", 200, 200),
        ("[::1]:8000", 200, 200),
        ("LocalHost.", 200, 200),
        ("app.localhost:1", 200, 200),
        ("proxy.example:443", 200, 200),
        ("192.0.2.7:8000", 403, 200),
        ("container:8000", 403, 200),
        ("other.example", 403, 403),
        ("localhost.other.example", 403, 403),
        ("127.0.0.1.other.example", 403, 403),
        ("localhost@other.example", 403, 403),
        ("", 403, 403),
    ],
)
def test_without_keys_only_known_hosts_pass(host, on_loopback, networked):
    gates = (KeylessAuth(["proxy.example"], networked=wide) for wide in (False, True))
    assert [status(auth, {"host": host}) for auth in gates] == [on_loopback, networked]


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("http://192.0.2.7:8000", 200),
        ("http://localhost:3000", 200),
        ("https://proxy.example", 200),
        ("http://192.0.2.8:8000", 403),
        ("https://other.example", 403),
        ("null", 403),
        ("file://localhost", 403),
    ],
)
def test_without_keys_pages_from_elsewhere_are_refused(origin, expected):
    auth = KeylessAuth(["proxy.example"], networked=True)
    assert status(auth, {"host": "192.0.2.7:8000", "origin": origin}) == expected


@pytest.mark.parametrize("name", ["*", "https://llm.example", ""])
def test_an_allowed_host_must_be_a_plain_name(name):
    with pytest.raises(StartupError, match="plain host name"):
        KeylessAuth([name])
