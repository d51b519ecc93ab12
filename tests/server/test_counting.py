"""Counting tokens leaves metadata, as a request does, so it must keep to the same limits."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from rorqual.core.metadata import MemoryMetadata
from rorqual.core.request import Scope
from tests.scripted import ScriptedService
from tests.server.sdks import Chat, Messages, Responses, tool, user

pytestmark = pytest.mark.slow


@pytest.fixture
def metadata():
    return Mock(wraps=MemoryMetadata())


@pytest.fixture
def service(metadata):
    service = ScriptedService()
    pipeline = replace(service.pipeline(), metadata=metadata)
    service.pipeline = lambda: pipeline
    return service


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (Chat, "/tokenize"),
        (Responses, "/v1/responses/input_tokens"),
        (Messages, "/v1/messages/count_tokens"),
    ],
)
def test_metadata_gets_the_requests_salt_and_retention(server, http, metadata, kind, path):
    extra = {"cache_salt": "ada", "prompt_cache_retention": "in_memory"}
    with kind(server.url) as api:
        body = api.json(user("hi"), tools=[tool("f")], extra=extra)
    assert http.post(path, json=body).status_code == 200
    kept = {(call.args[0], call.args[-1]) for call in metadata.method_calls}
    assert kept == {(Scope(salt="ada"), 0)}
