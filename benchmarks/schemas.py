"""How many real JSON Schemas are served, and whether replies under them are valid.

Schemas are drawn from JSONSchemaBench's `data` folder and compiled in the sandbox, as a request's
are. No model runs: each reply is a random walk through the masks, over a vocabulary of bytes.
"""

import argparse
import asyncio
import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from benchmarks.report import markdown
from benchmarks.tools import BenchmarkError, progress
from rorqual.core.errors import RequestError
from rorqual.core.request import Request
from rorqual.engine.grammar import Grammars, GrammarVocabulary
from rorqual.frontend.conversation import JsonSchema
from rorqual.frontend.grammars.replies import text_grammar

END = 256  # Every other token is the byte of its number.
WANDERING, LONGEST = 300, 3000  # Bytes, after which a reply heads for its end, and is given up.
_SPACE, _CLOSERS = b" \t\r\n", b'"]}'


def byte_vocabulary() -> str:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokens = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": END}
    return json.dumps(
        {
            "added_tokens": [{"id": END, "content": "</s>", "special": True, **flags}],
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]},
            "model": {"type": "BPE", "vocab": tokens, "merges": [], "byte_fallback": True},
        }
    )


def next_byte(allowed: list[int], text: bytes, words: list[bytes], rng: random.Random) -> int:
    """Choose at random, but tend to spell the schema's own words, so as to reach its properties."""
    if END in allowed:
        return END
    closers = [byte for byte in _CLOSERS if byte in allowed]
    if len(text) > WANDERING and closers and rng.random() < 0.9:
        return closers[0]
    begun = text[text.rfind(b'"') + 1 :]
    spelling = {word[len(begun)] for word in words if word.startswith(begun) and word != begun}
    if (known := sorted(spelling.intersection(allowed))) and rng.random() < 0.98:
        return rng.choice(known)
    if closers and rng.random() < 0.2:
        return closers[0]
    return rng.choice([byte for byte in allowed if byte not in _SPACE] or allowed)


async def sample(
    grammars: Grammars, request: Request, words: list[bytes], rng: random.Random
) -> bytes | None:
    """Give a whole reply, or None if it does not end in time."""
    text = b""
    async with grammars.constrain(request) as constraint:
        while len(text) < LONGEST:
            [mask] = constraint.masks(time.monotonic() + 60) or [RequestError("a mask is late")]
            if isinstance(mask, RequestError):
                raise mask
            allowed = [token for token in range(END + 1) if mask[token // 8] >> token % 8 & 1]
            if (token := next_byte(allowed, text, words, rng)) == END:
                return text
            text += bytes([token])
            constraint.take(token)
            constraint.request_mask()
    return None


def keywords(error: jsonschema.ValidationError) -> Iterator[str]:
    """Give the keywords on the way to a violation, and to those that caused it."""
    yield from map(str, error.schema_path)
    for cause in error.context:
        yield from keywords(cause)


def verdict(schema: Any, text: bytes, unenforced: tuple[str, ...]) -> str:
    named = {field.rpartition(".")[2] for field in unenforced}
    named |= {"then", "else"} if "if" in named else set()
    # An empty registry fetches nothing.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
    try:
        errors = list(validator.iter_errors(json.loads(text)))
    except (Unresolvable, re.error, OverflowError):
        return "Samples that `jsonschema` cannot judge"
    for error in errors:
        if named.isdisjoint(keywords(error)):
            progress(f"  {error.validator}: {error.message[:200]}")
            return "Samples that break another keyword"
    return "Samples that break only a named keyword" if errors else "Samples that are valid"


async def judge(grammars: Grammars, file: Path, samples: int, rng: random.Random) -> Counter[str]:
    schema, counts = json.loads(source := file.read_bytes()), Counter(Schemas=1)
    words = sorted(set(re.findall(rb'"([\w-]+")\s*:', source)))

    def request(strict: bool) -> Request:
        grammar = text_grammar(JsonSchema(schema, strict=strict))
        return Request(id=file.name, prompt=[0], grammar=grammar, stop_tokens=frozenset([END]))

    with suppress(RequestError):
        await grammars.check(request(strict=True))
        counts["Accepted when strict"] += 1
    try:
        unenforced = await grammars.check(lenient := request(strict=False))
        counts.update({"Accepted when not strict": 1, "With the header": bool(unenforced)})
        for _ in range(samples):
            text = await sample(grammars, lenient, words, rng)
            outcome = verdict(schema, text, unenforced) if text else "Samples that did not end"
            counts[outcome] += 1
            if outcome.endswith("another keyword"):
                progress(f"{file}: the sample above is invalid")
    except RequestError as error:
        progress(f"{file}: {error}")
        counts["Samples that failed"] += counts["Accepted when not strict"]
    return counts


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.schemas", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="JSONSchemaBench's data folder")
    parser.add_argument("--schemas", type=int, default=300)
    parser.add_argument("--samples", type=int, default=3, help="replies for each schema")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if len(files := sorted(arguments.data.rglob("*.json"))) < arguments.schemas:
        raise BenchmarkError(f"{arguments.data} holds only {len(files)} schemas")
    rng, counts = random.Random(arguments.seed), Counter[str]()
    with closing(Grammars(GrammarVocabulary(byte_vocabulary, END), END + 1, 1)) as grammars:
        for file in rng.sample(files, arguments.schemas):
            counts += asyncio.run(judge(grammars, file, arguments.samples, rng))
    rows = [{"": name, "Count": str(count)} for name, count in counts.items()]
    print(markdown("Schemas", f"Drawn from {len(files)} with seed {arguments.seed}.", rows))


if __name__ == "__main__":
    main()
