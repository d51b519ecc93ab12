import json
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from rorqual.cli import main
from rorqual.core.errors import StartupError
from rorqual.server.auth.key import Key
from rorqual.server.auth.keyring import Keyring
from rorqual.server.auth.keys_file import KeyFile

ANN, SECRET = Key.generate("ann", "team")
FIELDS_OF_1 = ("name", "tenant", "sha256", "retention", "concurrency", "created", "revoked")
TEXT = json.dumps({"version": 1, "keys": [{f: getattr(ANN, f) for f in FIELDS_OF_1}]}, indent=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "private" / "keys.json"


@pytest.fixture
def keys(path, capsys):
    def run(*words):
        main(["keys", *words, "--keys", str(path), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_secret_is_shown_once_and_kept_only_as_a_hash(keys, path):
    secret = keys("add", "ann", "--retention", "12h")["key"]
    assert secret not in path.read_text() + json.dumps(keys("list"))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    key = Keyring(path=path).find([secret])
    assert (key.tenant, key.retention_seconds()) == ("ann", 12 * 3600)


def test_the_hash_in_the_file_is_no_key(path):
    keyring = Keyring(path=written(path, TEXT))
    assert keyring.find([ANN.sha256, SECRET[:-1], SECRET + "0", ""]) is None
    assert keyring.find(["wrong", SECRET]) == ANN


def test_a_keyring_follows_additions_and_revocations_at_once(keys, path):
    first = keys("add", "ann")["key"]
    keyring = Keyring([first], path)
    second = keys("add", "laptop", "--tenant", "ann")["key"]
    assert keyring.find([first]).tenant == keyring.find([second]).tenant == "ann"
    keys("revoke", "ann")
    assert (keyring.find([first]), keyring.find([second]).name) == (None, "laptop")
    keys("revoke", second)
    assert keyring.find([second]) is None


def test_a_file_is_of_version_1_unless_a_key_has_models(keys, path):
    keyring = Keyring(path=written(path, TEXT))
    secret = keys("add", "bo", "--allow-model", "a", "--allow-model", "org/b")["key"]
    assert json.loads(path.read_text())["version"] == 2
    assert [keyring.find([secret]).may_use(m) for m in ("a", "org/b", "c")] == [True, True, False]
    assert keyring.find([SECRET]) == ANN
    assert keys("allow", "bo", "c")["models"] == ["c"]
    assert not keyring.find([secret]).may_use("a")
    keys("allow", "bo", "all")
    content = json.loads(path.read_text())
    assert (content["version"], tuple(content["keys"][1])) == (1, FIELDS_OF_1)


def test_a_file_that_breaks_admits_nobody_until_it_is_repaired(path, caplog):
    keyring = Keyring(["given"], written(path, TEXT))
    written(path, TEXT[:-2])
    assert [keyring.find([SECRET]) for _ in range(3)] == [None] * 3
    assert caplog.text.count("not valid JSON") == 1
    assert keyring.find(["given"])
    written(path, TEXT)
    assert keyring.find([SECRET]) == ANN


def test_each_key_given_as_an_option_is_the_same_tenant_everywhere():
    one, other = (Keyring(["alpha", "beta"]).find([secret]).tenant for secret in ("alpha", "beta"))
    assert other != one == Keyring(["alpha"]).find(["alpha"]).tenant
    assert "alpha" not in one


def test_edits_at_the_same_time_lose_no_key(path):
    def add(number):
        with KeyFile(path).edit(create=True) as filed:
            filed.append(Key.generate(f"key{number}", "team")[0])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(32)))
    assert len(KeyFile(path).read()) == 32
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["add", "ann"], "a key is named ann already"),
        (["add", "team"], "there is a tenant team already"),
        (["add", "default"], "there is a tenant default already"),
        (["add", "../up"], "name must be"),
        (["add", "bob", "--tenant", SECRET], "tenant must be"),
        (["add", "bob", "--retention", "3"], "retention must be a time"),
        (["revoke", SECRET + "0"], "no such key"),
        (["allow", "ann"], "name the models"),
        (["allow", "ann", ""], "one or more names"),
    ],
    ids=range(9),
)
def test_a_refused_command_changes_nothing_and_repeats_no_secret(
    keys, path, capsys, words, message
):
    written(path, TEXT)
    with pytest.raises(SystemExit):
        keys(*words)
    error = capsys.readouterr().err
    assert message in error
    assert SECRET not in error
    assert path.read_text() == TEXT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(path, encoding):
    assert KeyFile(written(path, TEXT.replace("\n", "\r\n").encode(encoding))).read() == [ANN]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        (b"\x80\x81", "not JSON text"),
        (SECRET, "line 1 is not valid JSON"),
        (TEXT.replace('"version": 1', '"version": 3'), "needs a newer Rorqual"),
        (TEXT.replace('"revoked": null', '"revokd": "today"'), "a field other than"),
        (TEXT.replace('"revoked": null', '"revoked": "x", "revoked": null'), "given twice"),
        (TEXT.replace('"revoked": null', '"revoked": true'), r"\[0\].revoked"),
        (TEXT.replace(ANN.sha256, SECRET), "64 lower-case hex digits"),
        (json.dumps({"version": 1, "keys": [asdict(ANN)] * 2}), "the same name"),
    ],
    ids=range(9),
)
def test_a_doubtful_file_stops_the_start(path, content, message):
    with pytest.raises(StartupError, match=message) as refusal:
        Keyring(path=written(path, content))
    assert SECRET not in str(refusal.value)
