"""The S3 tier's settings and odd answers. Every endpoint is a mock on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rorqual.core.errors import StartupError
from rorqual.store.tiers import open_tier, s3

pytestmark = pytest.mark.slow

KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.calls.append((self.command, self.path))
        statuses = self.server.put_statuses if self.command == "PUT" else []
        self.send_response(statuses.pop(0) if statuses else 404)
        self.send_header("etag", '"1"')
        self.send_header("content-length", "0")
        self.end_headers()

    do_GET = do_PUT = answer

    def log_message(self, *message):
        pass


@pytest.fixture
def mock(monkeypatch):
    """It stands for S3, the metadata address and the token service alike."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.put_statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name in ("AWS_METADATA_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_STS"):
            monkeypatch.setenv(name, server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def open_with(mock, monkeypatch):
    def open_bucket(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(mock=mock.url))
        return open_tier("s3://kv")

    return open_bucket


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"AWS_CONTAINER_CREDENTIALS_FULL_URI": "{mock}"}, "AUTHORIZATION_TOKEN_FILE too"),
        ({"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "token"}, "FULL_URI too"),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "token"}, "needs AWS_ROLE_ARN too"),
        ({"AWS_ROLE_ARN": "role"}, "needs AWS_WEB_IDENTITY_TOKEN_FILE too"),
        ({"AWS_ACCESS_KEY_ID": "test-key"}, "needs AWS_SECRET_ACCESS_KEY too"),
        ({"AWS_SKIP_SIGNATURE": "false"}, "needs credentials"),
        (KEYS | {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL must begin with http"),
    ],
)
def test_incomplete_settings_are_refused_before_any_call(mock, open_with, variables, complaint):
    with pytest.raises(StartupError, match=complaint):
        open_with(variables).get("name")
    assert mock.calls == []


@pytest.mark.parametrize("variables", [KEYS, {"AWS_SKIP_SIGNATURE": "true"}], ids=["keys", "none"])
def test_complete_settings_call_only_the_bucket(mock, open_with, variables):
    assert open_with(variables).get("name") is None
    assert mock.calls == [("GET", "/kv/name")]


def test_the_machines_role_is_used_when_it_is_asked_for(mock, open_with):
    with pytest.raises(OSError, match="S3"):
        open_with({}).get("name")
    assert mock.calls[0] == ("PUT", "/latest/api/token")


def test_the_endpoint_for_s3_comes_before_the_general_one(mock, open_with):
    general = {"AWS_ENDPOINT_URL": "https://127.0.0.1:1"}
    tier = open_with(KEYS | general | {"AWS_ENDPOINT_URL_S3": "{mock}"})
    assert (tier.get("name"), mock.calls) == (None, [("GET", "/kv/name")])
    assert tier.location == f"s3://kv at 127.0.0.1:{mock.server_port}"


def test_a_conflict_is_tried_again_and_never_taken_for_an_object(mock, open_with, monkeypatch):
    monkeypatch.setattr(s3, "_CONFLICT_PAUSES", (0, 0))
    tier, mock.put_statuses = open_with(KEYS), [409, 409, 200, 409, 409, 409]
    assert tier.put("name", [b"value"])
    with pytest.raises(OSError, match="conflict"):
        tier.put("name", [b"value"])
