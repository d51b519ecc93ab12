"""Headless Chromium, kept off the network."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Chromium is absent: install the package chromium")
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=path, args=_QUIET) as it,
    ):
        yield it
