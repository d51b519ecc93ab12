# ruff: noqa: RUF001 (DeepSeek's control tokens are spelled with full-width bars)
"""Small stand-ins for model families: SmolLM2's vocabulary, with their tokens and conventions."""

import functools
from typing import NamedTuple

import tokenizers

from rorqual.models.checkpoint import Checkpoint
from rorqual.prompt.codec import Codec
from rorqual.prompt.tokenizer import Tokenizer
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M


class Family(NamedTuple):
    template: str
    special: list[str]  # The first ends a turn.
    added: tuple[str, ...] = ()  # Control tokens that are not flagged special.


# Keeps only the reasoning that follows the user's last message.
QWEN = r"""
{%- set first = messages[0].content if messages[0].role == 'system' else '' %}
{%- if first or tools %}{{ '<|im_start|>system\n' + first }}
  {%- for tool in tools or [] %}{{ '\nTool: ' + tool | tojson }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- set seen = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response><|im_end|>\n' }}
  {%- elif m.role != 'system' or not loop.first %}{{ '<|im_start|>' + m.role + '\n' }}
    {%- if m.reasoning_content and loop.index > seen.user %}
      {{- '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}{% if m.content or not loop.first %}{{ '\n' }}{% endif %}
      {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}{{ '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""

# Shows one call a turn.
LLAMA3 = r"""
{%- for tool in tools or [] %}
  {{- '<|start_header_id|>system<|end_header_id|>\n\n' + tool | tojson + '<|eot_id|>' }}
{%- endfor %}
{%- for m in messages %}
  {{- '<|start_header_id|>' + m.role | replace('tool', 'ipython') + '<|end_header_id|>\n\n' }}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- {'name': f.name, 'parameters': f.arguments} | tojson }}
  {%- else %}{{ m.content | trim }}{% endif %}{{ '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}"""

# Insists on alternating turns, on short ids, and on having the system message first.
MISTRAL = r"""
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- set next = namespace(role='user') %}
{%- for m in messages %}
  {%- if m.role == 'system' and loop.first %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]
  {%- elif m.role == 'tool' %}
    {%- if m.tool_call_id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}
    {{- '[TOOL_RESULTS]' + m.tool_call_id + ' ' + m.content + '[/TOOL_RESULTS]' }}
  {%- elif m.tool_calls %}CALLS</s>
  {%- elif m.role != next.role %}{{ raise_exception('roles must alternate') }}
  {%- elif m.role == 'user' %}[INST]{{ m.content }}[/INST]{% set next.role = 'assistant' %}
  {%- else %}{{ m.content }}</s>{% set next.role = 'user' %}
  {%- endif %}
{%- endfor %}"""
_LISTED = "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
_NAMED = (
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}"
    "[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"
)
_MISTRAL_TOKENS = ["</s>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"] + [
    f"[{slash}{name}]"
    for name in ("INST", "SYSTEM_PROMPT", "AVAILABLE_TOOLS", "TOOL_RESULTS")
    for slash in ("", "/")
]

# Thinks unless told not to, and keeps past reasoning when there are tools.
DSML = r"""
{%- set thinks = thinking is not false %}
{%- for tool in tools or [] %}{{ '<｜System｜>' + tool.function | tojson }}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'system' %}<｜System｜>{{ m.content }}
  {%- elif m.role == 'user' %}<｜User｜>{{ m.content }}
  {%- elif m.role == 'tool' %}<｜User｜><tool_result>{{ m.content }}</tool_result>
  {%- else %}<｜Assistant｜>
    {%- if thinks and (tools or loop.last) %}<think>{{ m.reasoning_content }}{% endif %}
    {{- '</think>' + m.content }}
    {%- if m.tool_calls %}{{ '\n\n<｜DSML｜ calls>\n' }}
      {%- for call in m.tool_calls %}{{ '<｜DSML｜ invoke name="' + call.function.name + '">\n' }}
        {%- for key, value in call.function.arguments.items() %}
          {{- '<｜DSML｜ parameter name="' + key + '" string="' + (value is string) | tojson }}
          {{- '">' + (value if value is string else value | tojson) + '</｜DSML｜ parameter>\n' }}
        {%- endfor %}{{ '</｜DSML｜ invoke>\n' }}
      {%- endfor %}</｜DSML｜ calls>
    {%- endif %}<｜end▁of▁sentence｜>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinks else '</think>' }}
{%- endif %}"""

_THINK = ("<think>", "</think>")
FAMILIES = {
    "qwen": Family(
        QWEN,
        ["<|im_end|>"],
        (*_THINK, "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    ),
    "llama3": Family(
        LLAMA3, ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
    ),
    "mistral": Family(MISTRAL.replace("CALLS<", _LISTED + "<"), _MISTRAL_TOKENS),
    "mistral-named": Family(MISTRAL.replace("CALLS<", _NAMED + "<"), _MISTRAL_TOKENS),
    "dsml": Family(
        DSML,
        ["<｜end▁of▁sentence｜>", "<｜System｜>", "<｜User｜>", "<｜Assistant｜>"],
        (*_THINK, "｜DSML｜"),
    ),
}
REAL = {"smollm2": SMOLLM2_135M, "granite": GRANITE_MOE}
NAMES = [*REAL, *FAMILIES]


@functools.cache
def family_codec(name):
    checkpoint = Checkpoint.open(REAL.get(name, SMOLLM2_135M))
    if name in REAL:
        return Codec.load(checkpoint.folder, checkpoint.config, checkpoint.generation_config)
    family = FAMILIES[name]
    backend = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    backend.add_special_tokens(family.special)
    backend.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in family.added])
    tokenizer = Tokenizer(backend, {"eos_token": family.special[0]})
    return Codec.build(tokenizer, family.template, {}, {})
