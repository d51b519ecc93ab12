import httpx
import openai
import pytest

from tests.scripted import ScriptedService, serving


@pytest.fixture
def service():
    return ScriptedService("Hello there, world!")


@pytest.fixture
def server(service):
    with serving(service) as running:
        yield running


@pytest.fixture
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False, verify=False)  # Plain HTTP: no CAs to load.
    url = f"{server.url}/v1"
    with openai.OpenAI(base_url=url, api_key="test", max_retries=0, http_client=direct) as sdk:
        yield sdk


@pytest.fixture
def http(server):
    """For what the SDK will not send, or does not show."""
    with httpx.Client(base_url=server.url, trust_env=False, verify=False, timeout=60) as raw:
        yield raw
