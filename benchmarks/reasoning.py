"""A real model that reasons, through the official SDKs: a budget, a tool call and its result."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.server import HOST, serve
from tests.server.sdks import APIS, Api, result, tool, user

BUDGET = 64
WEATHER = tool("get_weather", "Get the current weather in a city.", city={"type": "string"})


def check(api: Api, count_tokens: Callable[[str], int]) -> bool:
    budget = {"temperature": 0, "thinking": {"type": "enabled", "budget_tokens": BUDGET}}
    sum_ = api.ask(user("What is 17 times 23? Give only the number."), max_tokens=400, extra=budget)
    reasoned = count_tokens(sum_.reasoning)
    print(f"{api.path}: {reasoned} tokens of reasoning, then {sum_.text[-80:]!r}")

    question = user("What is the weather in Paris right now?")
    options = {"tools": [WEATHER], "max_tokens": 400, "extra": budget}
    first = api.ask(question, **options)
    print(f"  called {first.called}")
    if first.called != [("get_weather", {"city": "Paris"})]:
        return False
    report = result(first.calls[0].id, '{"temperature_celsius": 23, "sky": "foggy"}')
    second = api.ask(question, first, report, **options)
    computed = first.prompt_tokens + first.output_tokens - 1
    print(f"  hit {second.cached_tokens} of {computed} tokens, and said {second.text!r}")
    return 0 < reasoned <= BUDGET and bool(sum_.text) and "23" in second.text


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.reasoning", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--cache", type=Path, help="keeps the packed weights for the next run")
    given, passed = parser.parse_args(), True
    with (
        tempfile.TemporaryDirectory() as scratch,
        serve(given.model, [], given.cache or Path(scratch)) as server,
    ):

        def count_tokens(text: str) -> int:
            return server.post("/tokenize", {"prompt": text, "add_special_tokens": False})["count"]

        for number, kind in enumerate(APIS):
            with kind(f"http://{HOST}:{server.port}", streamed=number != 1) as api:
                passed &= check(api, count_tokens)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
