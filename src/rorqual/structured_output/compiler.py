"""From a request's grammar to llguidance's matcher, or to an error that names the culprit.

A request's grammar is in llguidance's form, with additions that leave all work on callers' text to
the sandbox. An inner grammar may be `{"regex": …}`, or `{"source": …}` in Lark or GBNF. Its schemas
are as the caller wrote them. And `origins` lists what the caller wrote, each as an `Origin`.
"""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from rorqual.core.errors import RequestError
from rorqual.structured_output.keywords import Loss, Node, Rewritten
from rorqual.structured_output.protocol import Origin
from rorqual.structured_output.relaxing import relax

# Ten to twenty-five times llguidance's own limits, which refuse an object of 500 optional
# properties. Errors are short, since the long form quotes the reply.
LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=1_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
_OPTIONS = "x-guidance"
_PLAIN_WORDS = {
    "NoExtensionBias": "nothing can match it",
    "lexer error: too many expressions": (
        f"one token takes more than the limit of {LIMITS.step_lexer_fuel} steps of its lexer"
    ),
    "recursion limit exceeded": "it is nested deeper than the limit of 128 levels of JSON",
    "panic": "llguidance cannot read it",
}


def compile_grammar(
    tokenizer: LLTokenizer, grammar: str, report: Callable[[list[str]], object] = len
) -> LLMatcher:
    """Compile a grammar, and `report` the fields of the request that it does not enforce."""
    whole = json.loads(grammar) if grammar.startswith("{") else {}
    origins = msgspec.convert(whole.pop("origins", []), list[Origin])
    unenforced: list[str] = []
    for thorough in (False, True) if origins else (False,):  # Most schemas need no search.
        if origins:
            inner, unenforced = _enforceable(whole["grammars"], origins, thorough)
        try:
            if origins:
                grammar = json.dumps(whole | {"grammars": [*map(_translate, inner)]})
            matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # Only this shows that a grammar matches nothing at all.
            if not matcher.is_error():
                report(unenforced)
                return matcher
            complaint = matcher.get_error()
        except MemoryError:
            raise
        except BaseException as error:  # As a panic in Rust is.
            complaint = _describe(error)
    path = origins[0].path if len(origins) == 1 else "grammar"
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


def _enforceable(
    grammars: list[Node], origins: list[Origin], thorough: bool
) -> tuple[list[Node], list[str]]:
    """Give the grammars with schemas that llguidance takes, and the fields that were given up."""

    @cache
    def adapted(text: str, by_parameter: bool) -> tuple[Node, list[Loss]]:
        return _adapt(json.loads(text), by_parameter, thorough)

    def adapt(schema: Node, by_parameter: bool = False) -> tuple[Node, list[Loss]]:
        return adapted(json.dumps({k: v for k, v in schema.items() if k != _OPTIONS}), by_parameter)

    unenforced, named = [], set[str]()
    for origin in origins:
        if "json_schema" in origin.grammar:
            _, losses = adapt(origin.grammar["json_schema"], origin.by_parameter)
        elif not origin.grammar:
            losses = [Loss("", "", "it was left out")]
        else:
            losses = [Loss("", "", cause)] if thorough and (cause := _fault(origin.grammar)) else []
        unenforced += _excused(origin, losses)
        named |= {loss.keyword for loss in losses}
    inner = []
    for grammar in grammars:
        if given := grammar.get("json_schema"):
            schema, losses = adapt(given)
            grammar = grammar | {"json_schema": schema | {_OPTIONS: given.get(_OPTIONS, {})}}
            # A parameter by itself may fail where its tool's whole schema does not.
            if unnamed := [Loss("", "", e.reason) for e in losses if e.keyword not in named]:
                strict = any(origin.demand == "all" for origin in origins)
                tools = Origin({}, "a tool's parameter", "tools", "all" if strict else "any")
                unenforced += _excused(tools, unnamed)
        inner.append(grammar)
    return inner, list(dict.fromkeys(unenforced))


def _adapt(schema: Node, by_parameter: bool, thorough: bool) -> tuple[Node, list[Loss]]:
    try:
        rewritten = Rewritten(schema, by_parameter)
        cause = relax(rewritten, lambda part: _fault({"json_schema": part})) if thorough else ""
    except RecursionError as error:
        cause = _describe(error)
    if not cause:
        return rewritten.schema, rewritten.losses
    anything = {"type": "object"} if schema.get("type") == "object" else {}
    return anything, [Loss("", "", cause, invalid=True)]


def _excused(origin: Origin, losses: list[Loss]) -> list[str]:
    """Give the fields of these losses, or refuse the first that the caller does not put up with."""
    for loss in losses:
        if origin.demand == "all" or (origin.demand == "valid" and loss.invalid):
            raise loss.refusal(origin.owner, origin.path)
    return [loss.field(origin.path) for loss in losses]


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
