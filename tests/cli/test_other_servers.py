"""A command line with another server's habits, given to a real fleet."""

import re
import signal
import subprocess
import sys

import httpx
import pytest


@pytest.mark.slow
def test_a_fleet_takes_a_name_a_context_sampling_and_a_log_level(tiny_dense, tmp_path, monkeypatch):
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path))
    line = "--all 1 --port 0 --store none -t 1 -c 256 --alias coder --temp 0 --verbose"
    command = [sys.executable, "-m", "rorqual", "fleet", "-m", tiny_dense, *line.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as fleet:
        try:
            url = re.match(r"Serving coder at (\S+)", fleet.stdout.readline())[1]
            with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as http:
                [model] = http.get("/v1/models").json()["data"]
                greedy, sampled = (
                    http.post("/v1/completions", json={"prompt": [5], "n": 4} | fields).json()
                    for fields in ({}, {"temperature": 100})
                )
            fleet.send_signal(signal.SIGTERM)
            log = fleet.communicate(timeout=60)[1]
        finally:
            fleet.kill()
    assert (model["id"], model["max_model_len"], greedy["model"]) == ("coder", 256, "coder")
    assert len({choice["text"] for choice in greedy["choices"]}) == 1
    assert len({choice["text"] for choice in sampled["choices"]}) > 1
    assert "DEBUG Packing weights" in log  # A worker says so.
