"""No wrong value anywhere in a rich request may get past the parsers as a server error."""

import copy

import pytest

from tests.frontend.families import family_processor
from tests.scripted import ScriptedService
from tests.server.sdks import APIS, assistant, result, system, tool, user

pytestmark = pytest.mark.slow

ABSENT = object()
WRONG = [ABSENT, None, "", -1, [], [None], {}]


@pytest.fixture
def service():
    return ScriptedService("ok", processor=family_processor("qwen"))


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def with_value(body, path, value):
    holder = body = copy.deepcopy(body)
    for key in path[:-1]:
        holder = holder[key]
    if value is ABSENT:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return body


@pytest.mark.parametrize("kind", APIS)
def test_every_wrong_value_is_served_or_refused_in_short(server, http, kind):
    history = [system("Hm."), user("hi"), assistant("So.", ("c", "f", '{"a": 1}'), reasoning="Ah.")]
    strict = tool("f", a={"type": "integer"}) | {"strict": True}
    with kind(server.url) as api:
        body = api.json(*history, result("c", "1"), tools=[strict], choice="f", thinking=True)
    statuses = set()
    for path in places(body):
        for value in WRONG:
            response = http.post(kind.path, json=with_value(body, path, value))
            statuses.add(response.status_code)
            if response.status_code != 200:
                assert response.status_code == 400, (path, value)
                assert len(response.json()["error"]["message"]) < 200
    assert statuses == {200, 400}
