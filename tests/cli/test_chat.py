import io
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest

from rorqual.cli import main
from rorqual.cli.chat import _show, stream_chat
from rorqual.core.errors import EngineError
from tests.frontend.families import family_processor
from tests.scripted import ScriptedService, real_processor, serving
from tests.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(typed, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        main(["chat", *map(str, arguments)])

    return run


def prompts(service):
    return [real_processor().tokenizer.decode(request.prompt) for request in service.requests]


def test_each_piped_line_is_a_turn_of_one_conversation(chat, capsys):
    service = ScriptedService("Hello 😸")
    with serving(service) as server:
        options = ["--system", "Be brief.", "--temperature", 0, "--max-tokens", 9]
        chat("one\n\ntwo\n/new\nthree", "--url", f"{server.url}/v1/", *options)
    assert capsys.readouterr().out == "Hello 😸\n" * 3
    first, second, third = prompts(service)
    assert first.startswith("<|im_start|>system\nBe brief.")
    assert second.startswith(first + "Hello 😸")
    assert third == first.replace("one", "three")
    assert (service.requests[0].sampling.temperature, service.requests[0].max_tokens) == (0, 9)


@pytest.mark.parametrize(
    ("typed", "complaint"), [("a " * 3000, "400: prompt is too long"), ("a", "a kernel failed")]
)
def test_the_servers_errors_end_a_piped_chat(chat, capsys, typed, complaint):
    service = ScriptedService(EngineError("a kernel failed"))
    with serving(service) as server, pytest.raises(SystemExit, match="1"):
        chat(typed, "--url", server.url)
    assert complaint in capsys.readouterr().err


def test_a_socks_proxy_for_other_programs_is_ignored(chat, capsys, monkeypatch):
    with serving(ScriptedService("Hello.")) as server:
        monkeypatch.setenv("all_proxy", server.url.replace("http", "socks5"))
        chat("hi", "--url", server.url)
    assert capsys.readouterr().out == "Hello.\n"


def test_a_server_that_is_not_there(chat, capsys):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(SystemExit, match="1"):
            chat("hi", "--url", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
    assert "Connection refused" in capsys.readouterr().err


def test_at_a_terminal_ctrl_c_ends_the_reply_and_not_the_chat(chat):
    service = ScriptedService()
    service.script = lambda _: ["Endless", threading.Event()] if service.cancelled == [] else ["Ok"]
    keyboard, terminal = pty.openpty()
    with serving(service) as server:
        command = [sys.executable, "-m", "rorqual", "chat", "--url", server.url]
        with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as process:
            try:
                os.write(keyboard, b"one\n")
                shown = b""
                while b"Endless" not in shown:
                    shown += process.stdout.read1() or pytest.fail("the chat ended")
                process.send_signal(signal.SIGINT)
                eventually(lambda: service.cancelled)
                os.write(keyboard, b"two\n\x04")
                assert b"Ok" in process.stdout.read()
                assert process.wait() == 0
            finally:
                process.kill()
    os.close(keyboard)
    os.close(terminal)
    assert "assistant\nEndless<|im_end|>" in prompts(service)[1]


def test_a_local_model(chat, capsys, tiny_dense):
    options = [tiny_dense, "--threads", 1, "--memory", "16M", "--seed", 1, "--max-tokens", 20]
    chat("hi\n/new\nhi\n", *options)
    shown = capsys.readouterr().out
    assert len(shown) > 4
    assert shown == shown[: len(shown) // 2] * 2


def test_reasoning_is_shown_only_at_a_terminal(chat, capsys):
    with serving(ScriptedService("Hm.</think>Yes.", processor=family_processor("dsml"))) as server:
        chat("one", "--url", server.url)
        assert capsys.readouterr().out == "Yes.\n"
        _show(stream_chat(server.url, None, [{"role": "user", "content": "one"}]), True)
    assert re.fullmatch(r"(\x1b\[2m[Hm.]+\x1b\[0m)+\n\nYes\.\n\n", capsys.readouterr().out)
