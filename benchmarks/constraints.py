"""A seeded generator of deep, wide, recursive and ambiguous constraints, run against a server.

python -m benchmarks.constraints --seconds 600

Every request must be served or refused with a 4xx, in time, and the server must live.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from benchmarks.server import HOST, serve

Json = dict[str, Any]
HANG_SECONDS = 120
_SIZES = (1, 2, 3, 5, 8, 20, 60, 200, 1000, 5000, 30_000)
_ODD = (None, True, -1, 1e308, "é" * 70, "", [], {}, [[]], "#", "(", {"$ref": "#"}, 2**70, "\x00")
_KEYWORDS = """type required properties items prefixItems anyOf allOf oneOf not enum const pattern
    format minimum maximum multipleOf minLength maxLength minItems maxItems uniqueItems $ref $id
    $defs patternProperties additionalProperties minProperties x-guidance""".split()  # noqa: SIM905


def _leaf(rng: random.Random) -> Json:
    size = rng.choice(_SIZES)
    return rng.choice(
        [
            {"type": rng.choice(["string", "integer", "number", "boolean", "null", "object"])},
            {"type": "string", "minLength": size, "maxLength": size * rng.choice([1, 999])},
            {"type": "string", "pattern": _pattern(rng, 2)},
            {"type": "number", "minimum": -(10.0 ** min(size, 300)), "multipleOf": 1 / size},
            {"type": "array", "minItems": size, "maxItems": size * 2},
            {"enum": [f"value {i}" for i in range(min(size, 200))]},
            {rng.choice(_KEYWORDS): rng.choice(_ODD)},
        ]
    )


def _wrap(rng: random.Random, inner: Json) -> Json:
    return rng.choice(
        [
            {"type": "object", "properties": {"a": inner}, "required": rng.choice([[], ["a"]])},
            {"type": "array", "items": inner, "minItems": rng.choice([0, 1, 3])},
            {rng.choice(["anyOf", "allOf", "oneOf"]): [inner, {"type": "object"}]},
        ]
    )


def _deep_schema(rng: random.Random, size: int) -> Json:
    schema = _leaf(rng)
    for _ in range(min(size, 250)):
        schema = _wrap(rng, schema)
    return schema


def _wide_schema(rng: random.Random, size: int) -> Json:
    leaves = [_leaf(rng) for _ in range(rng.choice([1, 4]))]
    parts = {f"p{i}": rng.choice(leaves) for i in range(min(size, 5000))}
    return rng.choice(
        [
            {"type": "object", "properties": parts},
            {"patternProperties": {f"^{name}$": part for name, part in parts.items()}},
            {rng.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): list(parts.values())},
        ]
    )


def _linked_schema(rng: random.Random, size: int) -> Json:
    """Definitions in a chain, a ring or a tangle, where each may refer to others twice."""
    count, step = min(size, 5000), rng.choice([lambda i: i + 1, lambda i: rng.randint(0, i + 1)])
    fan, join = rng.choice([1, 1, 2]), rng.choice(["anyOf", "allOf", "prefixItems"])
    links = {
        f"d{i}": _wrap(rng, {join: [{"$ref": f"#/$defs/d{step(i)}"} for _ in range(fan)]})
        for i in range(count)
    }
    last = rng.choice([_leaf(rng), {"$ref": "#/$defs/d0"}, {"$ref": "#"}])
    return {"$defs": links | {f"d{count}": last}, "$ref": "#/$defs/d0"}


def _pattern(rng: random.Random, depth: int) -> str:
    if not depth:
        return rng.choice(["a", "a?b?", r"\w", r"\p{L}", ".", "[^a]", " ?", "(a|ab)", "(?i:k)", ""])
    inner = _pattern(rng, depth - 1)
    repeat = rng.choice(["*", "+", "?", "{1,20}", "{3}", "{0,1000}", ""])
    return rng.choice([f"({inner}){repeat}", f"({inner}|{_pattern(rng, 0)}+){repeat}\\.?"])


def _regex(rng: random.Random, size: int) -> str:
    return rng.choice(
        [
            _pattern(rng, min(size, 300)),
            _pattern(rng, 1) * size,
            "|".join(f"{_pattern(rng, 1)}{i}" for i in range(size)),
            f"[ab]*a[ab]{{{size}}}",
        ]
    )


def _grammar(rng: random.Random, size: int) -> str:
    count = min(size, 5000)

    def tangle(i: int) -> str:
        rules = [f"r{rng.randint(0, count)}" for _ in range(3)]
        return f'{rules[0]} {rules[1]} | {rules[2]}* "b" | /[a-z ]/'

    body = rng.choice([lambda i: f'"a" r{i + 1}?', lambda i: f"r{i + 1} r{i + 1}?", tangle])
    rules = [f"r{i}: {body(i)}" for i in range(count)]
    return rng.choice(
        [
            "\n".join(["start: r0", *rules, f'r{count}: "z" | r0']),
            "start: e\ne: " + " | ".join("e " * n for n in range(2, min(size, 9) + 2)) + " | /./",
            "start: " + "(" * size + '"a"' + ")*" * size,
            "root ::= " + "(" * size + "[a-z] root?" + ")+" * size,
            f'start: ("a"{{0,{size}}} /[a-z]?/){{0,{size}}}',
            f"start: A & ~B\nA: /{_pattern(rng, 3)}/\nB: /{_pattern(rng, 3)}/",
        ]
    )


_SCHEMAS: list[Callable[[random.Random, int], Json]] = [_deep_schema, _wide_schema, _linked_schema]


def request_body(seed: int) -> Json:
    rng = random.Random(seed)
    size, kind = rng.choice(_SIZES), rng.choice(["schema", "schema", "tool", "regex", "grammar"])
    body: Json = {
        "messages": [{"role": "user", "content": "Go."}],
        "max_tokens": rng.choice([4, 24]),
        "n": rng.choice([1, 1, 1, 3]),
        "stream": rng.random() < 0.3,
        "seed": seed,
    }
    if kind in ("regex", "grammar"):
        return body | {f"guided_{kind}": (_regex if kind == "regex" else _grammar)(rng, size)}
    schema = rng.choice(_SCHEMAS)(rng, size)
    if kind == "schema":
        return body | {"guided_json": schema}
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}
    return body | {"tools": [tool], "tool_choice": "required"}


async def fuzz(url: str, seconds: float, seeds: range, clients: int = 3) -> Counter[str]:
    """Count the outcomes. One that starts with "fault" must not happen, and names its seed."""
    outcomes: Counter[str] = Counter()
    left, deadline = iter(seeds), time.monotonic() + seconds

    async def keep_asking(client: httpx.AsyncClient) -> None:
        while time.monotonic() < deadline and (seed := next(left, None)) is not None:
            outcomes[await _ask(client, seed)] += 1

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
        await asyncio.gather(*(keep_asking(client) for _ in range(clients)))
        if (await client.get("/health")).status_code != 200:
            outcomes["fault: the server is not healthy"] += 1
    return outcomes


async def _ask(client: httpx.AsyncClient, seed: int) -> str:
    leaves = seed % 10 == 9  # As an impatient client does.
    content, headers = json.dumps(request_body(seed)), {"content-type": "application/json"}
    asking = client.stream("POST", "/v1/chat/completions", content=content, headers=headers)
    text = ""
    try:
        async with asyncio.timeout(0.1 if leaves else HANG_SECONDS), asking as answer:
            async for piece in answer.aiter_text():
                text += piece
    except TimeoutError:
        return "left" if leaves else f"fault: seed {seed} hung"
    except httpx.TransportError as error:
        # After a heartbeat has sent the status, a refusal ends by dropping the connection.
        if not text.lstrip().startswith('{"error":'):
            return f"fault: seed {seed} met {error!r}"
    if answer.status_code >= 500 or "server_error" in text:
        return f"fault: seed {seed} got {text[-200:]}"
    if '{"error":' not in text:
        return "served"
    return "refused by a limit" if "limit" in text else "refused"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + 1_000_000)
    with tempfile.TemporaryDirectory() as cache, serve(options.model, [], Path(cache)) as server:
        outcomes = asyncio.run(fuzz(f"http://{HOST}:{server.port}", options.seconds, seeds))
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")
    raise SystemExit(any(outcome.startswith("fault") for outcome in outcomes))


if __name__ == "__main__":
    main()
