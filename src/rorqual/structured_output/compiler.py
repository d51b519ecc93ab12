"""From a request's grammar to llguidance's matcher, or to an error that names the culprit.

A request's grammar is in llguidance's form, with two additions that leave all work on callers' text
to the sandbox. An inner grammar may be `{"regex": …}`, or `{"source": …}` in Lark or GBNF. And
`origins` lists what the caller wrote, each with its `owner` in words and its `path` in the request.
"""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from rorqual.core.errors import RequestError
from rorqual.structured_output.culprits import find_culprit, keyword_refusal

# Ten to twenty-five times llguidance's own limits, which refuse an object of 500 optional
# properties. Errors are short, since the long form quotes the reply.
LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=1_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
_PLAIN_WORDS = {
    "NoExtensionBias": "nothing can match it",
    "lexer error: too many expressions": (
        f"one token takes more than the limit of {LIMITS.step_lexer_fuel} steps of its lexer"
    ),
    "recursion limit exceeded": "it is nested deeper than the limit of 128 levels of JSON",
    "panic": "llguidance cannot read it",
}


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    origins = []
    if grammar.startswith("{"):
        whole = json.loads(grammar)
        origins = whole.pop("origins", [])
    try:
        if origins:
            grammar = json.dumps(whole | {"grammars": [*map(_translate, whole["grammars"])]})
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # Only this shows that a grammar matches nothing at all.
        if not matcher.is_error():
            return matcher
        complaint = matcher.get_error()
    except MemoryError:
        raise
    except BaseException as error:  # As a panic in Rust is.
        complaint = _describe(error)
    for origin in origins:
        _check(origin["grammar"], origin["owner"], origin["path"])
    path = origins[0]["path"] if len(origins) == 1 else "grammar"
    raise RequestError(f"the grammar cannot be enforced: {reason(complaint)}", path)


def reason(complaint: str) -> str:
    """The cause in one line, without the excerpt of a pattern that llguidance puts before it."""
    lines = complaint.strip().splitlines() or [""]
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    cause = (causes or lines)[0].split(". Enable")[0][:200]
    return next((words for sign, words in _PLAIN_WORDS.items() if cause.startswith(sign)), cause)


def _translate(inner: Mapping[str, Any]) -> Mapping[str, Any]:
    rest = {key: value for key, value in inner.items() if key not in ("regex", "source")}
    if "regex" in inner:
        return {**json.loads(LLMatcher.grammar_from_regex(inner["regex"]))["grammars"][0], **rest}
    return {"lark_grammar": any_to_lark(inner["source"]), **rest} if "source" in inner else inner


def _check(inner: Mapping[str, Any], owner: str, path: str) -> None:
    if not (cause := _fault(inner)):
        return
    if (schema := inner.get("json_schema")) and (
        culprit := find_culprit(schema, lambda part: _fault({"json_schema": part}))
    ):
        raise keyword_refusal(owner, path, *culprit)
    raise RequestError(f"{owner} cannot be enforced: {cause}", path)


def _fault(inner: Mapping[str, Any]) -> str:
    """Why llguidance refuses this grammar by itself, or nothing."""
    try:
        grammar = json.dumps({"grammars": [_translate(inner)]})
        complaint = LLMatcher.validate_grammar(grammar, limits=LIMITS)
    except MemoryError:
        raise
    except BaseException as error:
        complaint = _describe(error)
    return complaint and reason(complaint)


def _describe(error: BaseException) -> str:
    if isinstance(error, RecursionError):
        return "it is nested deeper than the limit of 1000 levels"
    return (str(error) or type(error).__name__) if isinstance(error, Exception) else "panic"
