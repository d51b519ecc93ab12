"""Faults that people met with agents on self-hosted servers, each through the official SDKs.

The engine, its cache and its grammars are real. Only the model is scripted.
"""

from contextlib import closing

import pytest

from tests.prompt.families import family_codec
from tests.scripted import ScriptedEngine


@pytest.fixture
def family():
    return "dsml"


@pytest.fixture
def service(family):
    with closing(ScriptedEngine("ok", codec=family_codec(family))) as engine:
        yield engine
