import httpx
import pytest

from tests.frontend.families import bytewise_processor, family_processor
from tests.scripted import ScriptedService, serving
from tests.server.sdks import APIS, Chat, Messages, Responses, openai_client


@pytest.fixture
def make_processor(request):
    """Only a slow test may download, so only it gets a real vocabulary. The others get bytes."""
    return family_processor if request.node.get_closest_marker("slow") else bytewise_processor


@pytest.fixture
def service(make_processor):
    return ScriptedService("Hello there, world!", processor=make_processor("smollm2"))


@pytest.fixture
def server(service):
    with serving(service) as running:
        yield running


@pytest.fixture
def client(server):
    with openai_client(server.url) as sdk:
        yield sdk


@pytest.fixture
def http(server):
    """For what the SDK will not send, or does not show."""
    with httpx.Client(base_url=server.url, trust_env=False, verify=False, timeout=60) as raw:
        yield raw


@pytest.fixture(params=["whole", "streamed"])
def streamed(request):
    return request.param == "streamed"


@pytest.fixture(params=APIS)
def api(request, server, streamed):
    """Each API, whole and streamed."""
    with request.param(server.url, streamed) as each:
        yield each


@pytest.fixture
def chat_api(server, streamed):
    with Chat(server.url, streamed) as api:
        yield api


@pytest.fixture
def responses(server, streamed):
    with Responses(server.url, streamed) as api:
        yield api


@pytest.fixture
def messages(server, streamed):
    with Messages(server.url, streamed) as api:
        yield api
