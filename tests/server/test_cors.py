"""Pages of other origins: which may call, and what they may read."""

import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from rorqual.core.errors import StartupError
from rorqual.server.auth.checks import KeyAuth, KeylessAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.server.auth.origins import Origins
from tests.browser import chromium
from tests.scripted import serving

APP = "https://app.example"
CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
ALLOWED = "access-control-allow-origin"
ASKS = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}


@contextmanager
def client_of(service, auth):
    with (
        serving(service, auth) as server,
        httpx.Client(base_url=server.url, trust_env=False, verify=False) as http,
    ):
        yield http


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("http://localhost:5173", True),
        ("https://app.localhost", True),
        ("http://127.0.0.2", True),
        ("http://[::1]:3000", True),
        (APP, True),
        ("app://notes.example", True),
        ("http://app.example", False),
        (f"{APP}:8443", False),
        (f"{APP}.other.example", False),
        ("https://sub.app.example", False),
        ("http://localhost.other.example", False),
        ("http://127.0.0.1.other.example", False),
        ("http://notlocalhost", False),
        ("http://localhost@other.example", False),
        ("file://localhost", False),
        ("null", False),
        ("", False),
    ],
)
def test_an_origin_is_on_loopback_or_named_exactly(origin, expected):
    assert (origin in Origins(["HTTPS://App.example:443/", "app://notes.example"])) == expected


@pytest.mark.parametrize("origin", ["null", "app.example", f"{APP}/page", "https://*.example", ""])
def test_what_is_no_origin_stops_the_start(origin):
    with pytest.raises(StartupError, match="allow-origin takes a scheme"):
        Origins([origin])


def test_the_wildcard_needs_keys_and_leaves_out_null():
    assert (APP in Origins(["*"]), "null" in Origins(["*"])) == (True, False)
    with pytest.raises(StartupError, match="needs keys"):
        KeylessAuth(origins=Origins(["*"]))


@pytest.mark.slow
@pytest.mark.parametrize("keyed", [False, True])
def test_only_an_allowed_page_reads_and_only_the_apis(service, keyed):
    origins = Origins([APP])
    auth = KeyAuth(Keyring(["test"]), origins) if keyed else KeylessAuth(origins=origins)
    ours, theirs = {"origin": APP, "x-api-key": "test"}, {"origin": "https://other.example"}
    with client_of(service, auth) as http:
        read = [
            http.options(CHAT, headers=ASKS | {"origin": APP}),
            http.post(CHAT, json=HI | {"stream": True}, headers=ours),
            http.post(CHAT, json={}, headers=ours),
            http.get("/nothing", headers=ours),
        ]
        unread = [http.options(CHAT, headers=ASKS | theirs), http.post(CHAT, headers=theirs)]
        unread += [http.get(path, headers=ours) for path in ("/", "/status", "/metrics", "/fleet")]
        unread.append(http.post(CHAT, json=HI | {"stream": True}, headers={"x-api-key": "test"}))
    assert [each.status_code for each in read] == [200, 200, 400, 404]
    assert [each.headers[ALLOWED] for each in read] == [APP] * 4
    assert not any("access-control-allow-credentials" in each.headers for each in read)
    assert [each.status_code for each in unread[:2]] == [401 if keyed else 403] * 2
    assert not any(ALLOWED in each.headers for each in unread)


def test_without_keys_an_allowed_origin_does_not_admit_its_host(service):
    with client_of(service, KeylessAuth(origins=Origins([APP]))) as http:
        answer = http.post(CHAT, json=HI, headers={"origin": APP, "host": "app.example"})
    assert answer.json()["error"]["code"] == "foreign_host"


CALL = """async ([url, key, body]) => {
  const headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
  try {
    const answer = await fetch(url, { method: body ? "POST" : "GET", headers, body });
    return [answer.status, answer.headers.get("x-request-id"), await answer.text()];
  } catch (error) {
    return error.name;
  }
}"""


@contextmanager
def site(folder):
    (folder / "index.html").write_text("<iframe sandbox=allow-scripts srcdoc=hi></iframe>")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.slow
def test_a_page_on_another_origin_calls_with_a_key(service, tmp_path):
    body = json.dumps(HI | {"stream": True})
    with (
        serving(service, KeyAuth(Keyring(["test"]))) as server,
        site(tmp_path) as url,
        chromium() as browser,
    ):
        page = browser.new_page()
        page.goto(url)
        status, request_id, events = page.evaluate(CALL, [server.url + CHAT, "test", body])
        assert (status, f"chatcmpl-{request_id}" in events) == (200, True)
        assert events.endswith("data: [DONE]\n\n")
        status, _, error = page.evaluate(CALL, [server.url + CHAT, "wrong", body])
        assert (status, json.loads(error)["error"]["code"]) == (401, "invalid_api_key")

        assert page.evaluate(CALL, [f"{server.url}/status", "test", None]) == "TypeError"
        assert page.frames[1].evaluate("origin") == "null"
        assert page.frames[1].evaluate(CALL, [server.url + CHAT, "test", body]) == "TypeError"
    assert len(service.requests) == 1
