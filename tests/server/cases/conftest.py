"""Faults that people met with agents on self-hosted servers, each through the official SDKs.

The engine, its cache and its grammars are real. Only the model is scripted.
"""

from contextlib import closing

import pytest

from tests.frontend.families import family_processor
from tests.scripted import ScriptedEngine


@pytest.fixture
def family():
    return "dsml"


@pytest.fixture
def service(family):
    with closing(ScriptedEngine("ok", processor=family_processor(family))) as engine:
        yield engine
