"""`rorqual explain`"""

import json as json_module
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rorqual.cli.options import ConfigFile, Repeatable, StoreFlags
from rorqual.core.errors import RequestError, StartupError
from rorqual.util.units import parse_duration

if TYPE_CHECKING:
    from rorqual.frontend.miss_analysis.audit import Audit

Report = dict[str, Any]

_ADVICE = {
    "timestamp": "move the time to the last message, or leave it out",
    "id": "move the id to the last message, or leave it out",
    "edited_history": "add to a conversation, and leave what was sent as it was",
    "changed_tools": "send the same tools on every turn, and narrow them with tool_choice",
    "changed_settings": "keep thinking, effort and template variables the same throughout",
    "template": "the chat template renders earlier turns differently once they are past",
    "expired": "raise --retention",
}


def explain(
    requests: Path,
    /,
    *,
    model: str | None = None,
    chat_template: Path | None = None,
    disable_rule: Repeatable = None,
    retention: str = StoreFlags().retention,
    json: bool = False,
    config: ConfigFile = None,
) -> None:
    """Say which requests in a log would miss the cache, where, and why.

    Parameters
    ----------
    requests
        A file with one request's body on each line, in any of the chat APIs' formats.
    model
        Whose tokenizer and template to use. Without one, token counts are estimates.
    chat_template
        A Jinja file to use in place of the model's chat template.
    disable_rule
        A rule for stable prefixes to switch off, as for serve.
    retention
        How long unused KV is kept, for logs that say when each request came.
    json
        Print JSON.
    """
    from rorqual.frontend.miss_analysis.audit import Audit, estimating_format
    from rorqual.loading import open_processor, read_rules

    rules, seconds = read_rules(disable_rule), parse_duration("retention", retention)
    if chat_template and not model:
        raise StartupError("--chat-template needs --model, for its tokenizer")
    chat = open_processor(model, chat_template).require_chat() if model else estimating_format()
    report = {"estimated": not model} | _report(requests, Audit(chat, rules, seconds))
    print(json_module.dumps(report, indent=2) if json else "\n".join(_lines(report)))


def _report(path: Path, audit: "Audit") -> Report:
    from rorqual.tools.request_log import read_entries, read_request

    findings, misses, skipped = [], [], []
    lost = Counter[str]()
    at = None
    for line, entry in read_entries(path):
        try:
            logged = read_request(entry)
            at = logged.at or at or datetime.now()
            findings.append(finding := audit.add(logged.conversation, logged.scope, at))
        except RequestError as error:
            skipped.append({"line": line, "error": str(error)})
            continue
        if finding.miss:
            misses.append({"line": line} | asdict(finding.miss))
            lost[finding.miss.cause] += finding.miss.lost_tokens
    if not findings:
        why = "; line {line}: {error}".format(**skipped[0]) if skipped else ""
        raise StartupError(f"{path} holds no chat request{why}")
    return {
        "requests": len(findings),
        "prompt_tokens": sum(finding.prompt_tokens for finding in findings),
        "reused_tokens": sum(finding.reused_tokens for finding in findings),
        "lost_tokens": lost.total(),
        "lost_by_cause": dict(lost.most_common()),
        "misses": misses,
        "skipped": skipped,
    }


def _lines(report: Report) -> Iterator[str]:
    for miss in report["misses"]:
        place = f" in {miss['where']}" if miss["where"] else ""
        yield (
            f"line {miss['line']}: {miss['cause']}{place} at token {miss['token']:,}; "
            f"{miss['lost_tokens']:,} tokens lost"
        )
    yield from ("line {line}: skipped: {error}".format(**each) for each in report["skipped"])
    share = report["reused_tokens"] / max(1, report["prompt_tokens"])
    yield (
        f"requests: {report['requests']:,}; prompt tokens: {report['prompt_tokens']:,}; "
        f"reused: {report['reused_tokens']:,} ({share:.1%}); lost: {report['lost_tokens']:,}"
    )
    for cause, tokens in report["lost_by_cause"].items():
        yield f"  {cause}: {tokens:,} lost; {_ADVICE[cause]}"
    if report["estimated"]:
        yield "Token counts are estimates; --model makes them exact."
