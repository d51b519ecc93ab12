# ruff: noqa: RUF001 (DeepSeek's control tokens are spelled with full-width bars)
"""Small stand-ins for model families: SmolLM2's vocabulary, with their tokens and conventions."""

import functools
from typing import NamedTuple

import tokenizers

from rorqual.frontend.text_processor import TextProcessor
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.models.loaders.checkpoint import Checkpoint
from tests.checkpoints import CHAT_TEMPLATE, GRANITE_MOE, SMOLLM2_135M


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

# Spells calls with tags, and their values as Python prints them.
QWEN_CODER = QWEN.replace(
    r"""'<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}""",
    r"""'<tool_call>\n<function=' + call.function.name + '>\n' }}
      {%- for key, value in call.function.arguments.items() %}
        {{- '<parameter=' + key + '>\n' ~ value ~ '\n</parameter>\n' }}
      {%- endfor %}{{ '</function>\n</tool_call>' }}""",
)

# Shows no tools, and takes arguments only as text. Past reasoning is cut from a turn's text.
DEEPSEEK = r"""
{%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'user' %}<｜User｜>{{ m.content }}
  {%- elif m.role == 'tool' %}<｜tool▁output▁begin｜>{{ m.content }}<｜tool▁output▁end｜>
  {%- elif m.role == 'assistant' %}<｜Assistant｜></think>{{ m.content.split('</think>')[-1] }}
    {%- if m.tool_calls %}<｜tool▁calls▁begin｜>
      {%- for call in m.tool_calls %}{{ CALL }}{% endfor %}<｜tool▁calls▁end｜>
    {%- endif %}<｜end▁of▁sentence｜>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}
{%- endif %}"""
_FENCED = r"'function<｜tool▁sep｜>' + call.function.name + '\n```json\n' + call.function.arguments"
_UNFENCED = "call.function.name + '<｜tool▁sep｜>' + call.function.arguments"
_DEEPSEEK_TOKENS = (
    *("<think>", "</think>", "<｜User｜>", "<｜Assistant｜>", "<｜tool▁sep｜>"),
    *(f"<｜tool▁{of}▁{end}｜>" for of in ("calls", "call", "output") for end in ("begin", "end")),
)

# As strict as gpt-oss's: one call a message, with text or reasoning but not both; no result
# without a call; a description for every tool; and a choice's default as a string. It drops the
# reasoning before the last answer, and every system message but the first.
HARMONY = r"""
{{- '<|start|>system<|message|>Reasoning: ' + reasoning_effort | default('medium') + '<|end|>' }}
{%- set told = messages[0].content if messages[0].role == 'system' else '' %}
{%- if told or tools %}<|start|>developer<|message|>{{ told }}
  {%- for f in (tools or []) | map(attribute='function') %}
    {{- '\n// ' + f.description + '\ntype ' + f.name }}
    {%- for p in f.parameters.properties.values() if p.enum %}{{ ' = ' + p.default }}{% endfor %}
  {%- endfor %}<|end|>
{%- endif %}
{%- set last = namespace(answer=0, call=none) %}
{%- for m in messages %}
  {%- if m.role == 'assistant' and 'tool_calls' not in m %}{% set last.answer = loop.index %}
  {%- endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>
  {%- elif m.role == 'tool' %}{{ '<|start|>functions.' + last.call }}
    {{- ' to=assistant<|channel|>commentary<|message|>' + m.content }}<|end|>
  {%- elif m.role == 'assistant' %}
    {%- set closing = loop.last and not add_generation_prompt %}
    {%- if m.thinking and (closing or loop.index > last.answer) %}
      {{- '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking }}<|end|>
    {%- endif %}
    {%- if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}{% set last.call = f.name %}
      {%- if m.content and m.thinking %}{{ raise_exception('text or reasoning') }}{% endif %}
      {{- '<|start|>assistant to=functions.' + f.name + '<|channel|>commentary json<|message|>' }}
      {{- f.arguments | tojson }}<|call|>
    {%- else %}{% set last.call = none %}<|start|>assistant<|channel|>final<|message|>
      {{- m.content + ('<|return|>' if closing else '<|end|>') }}
    {%- endif %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
_HARMONY_TOKENS = ("return", "call", "start", "end", "channel", "constrain", "message")

# Opens the reasoning itself, and shows some in every turn since the user's last message unless told
# to keep it all. It refuses a later system message, and has its own name for a high effort.
QWEN3_5 = (
    QWEN_CODER.replace(
        "m.reasoning_content and loop.index > seen.user",
        "m.role == 'assistant' and (preserve_thinking or loop.index > seen.user)",
    )
    .replace("+ m.reasoning_content +", "~ m.reasoning_content ~")
    .replace(r"\n\n' }}{% endif %}", r"\n\n' }}{% else %}{{ '<think>\n' }}{% endif %}")
    + """
{%- if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('late') }}{% endif %}
{%- if reasoning_effort in ('high', 'max') %}{{ raise_exception('xhigh') }}{% endif %}"""
)

# A tool loop is one turn, and a message's text comes after its results. Keys are sorted.
GEMMA4 = r"""
{%- macro spell(v) %}
  {%- if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}
    {%- for key, item in v | dictsort %}{{ key }}:{{ spell(item) }}{{ ',' if not loop.last }}
    {%- endfor %}{{ '}' }}
  {%- elif v is sequence %}[{% for item in v %}{{ spell(item) }}{{ ',' if not loop.last }}
    {%- endfor %}]
  {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
{%- if tools or enable_thinking %}{{ '<|turn>system\n' + ('<|think|>' if enable_thinking else '') }}
  {%- for tool in tools or [] %}<|tool>{{ spell(tool.function) }}<tool|>{% endfor %}<turn|>
{%- endif %}
{%- set seen = namespace(user=0, role='', text='') %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- set next = loop.nextitem.role if not loop.last else '' %}
  {%- if m.role == 'tool' %}
    {{- '<|tool_response>response:' ~ (seen.calls | selectattr('id', 'eq', m.tool_call_id)
      | map(attribute='function.name') | join) ~ spell({'value': m.content}) }}<tool_response|>
    {%- if next != 'tool' %}{{ seen.text }}{% endif %}
    {%- if next not in ('tool', 'assistant') and (next or seen.text) %}<turn|>{% endif %}
  {%- else %}
    {%- if m.role != 'assistant' or seen.role != 'assistant' %}
      {{- '<|turn>' + m.role | replace('assistant', 'model') + '\n' }}
    {%- endif %}
    {%- set seen.role, seen.text, seen.calls = m.role, m.content, m.tool_calls %}
    {%- if m.reasoning_content and loop.index > seen.user %}
      {{- '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' }}
    {%- endif %}
    {%- for call in m.tool_calls or [] %}
      {{- '<|tool_call>call:' + call.function.name + spell(call.function.arguments) }}<tool_call|>
    {%- else %}{{ m.content }}{{ '<turn|>' if not m.role == next == 'assistant' }}
    {%- endfor %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}{{ '<|turn>model\n' }}
  {{- '<|channel>thought\n<channel|>' if enable_thinking is false }}
{%- endif %}"""
_GEMMA4_TOKENS = [
    *(
        spelling
        for name in ("turn", "tool", "tool_call", "tool_response", "channel")
        for spelling in (f"<{name}|>", f"<|{name}>")
    ),
    *('<|"|>', "<|think|>"),
]

# Nothing closes a turn. BREAK is a line break in GLM-4.5, and nothing in 4.7.
GLM = r"""
{%- for tool in tools or [] %}<|system|>{{ tool | tojson }}{% endfor %}
{%- set seen = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}{{ '<|' + m.role | replace('tool', 'observation') + '|>BREAK' }}
  {%- if m.role == 'assistant' %}
    {{- '<think>' ~ (m.reasoning_content if loop.index > seen.user) ~ '</think>BREAK' }}
  {%- endif %}{{ m.content }}
  {%- for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function.name + 'BREAK' }}
    {%- for key, value in call.function.arguments.items() %}
      {{- '<arg_key>' + key + '</arg_key>BREAK<arg_value>' }}
      {{- (value if value is string else value | tojson) + '</arg_value>BREAK' }}
    {%- endfor %}</tool_call>
  {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>
  {{- 'BREAK<think></think>' if enable_thinking is false }}
{%- endif %}"""
_GLM_ROLES = [f"<|{role}|>" for role in ("endoftext", "system", "user", "assistant", "observation")]
_GLM_TAGS = tuple(
    f"<{slash}{tag}>"
    for tag in ("think", "tool_call", "arg_key", "arg_value")
    for slash in ("", "/")
)

# Shows tools and results, but no calls, and TOOLS is all that tells how those are spelled.
UNCALLING = r"""
{%- if tools %}{{ '<|im_start|>system\nTOOLS' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# With thinking off, every turn of the assistant's begins with empty reasoning.
SMOLLM3 = r"{% set off = '<think>\n\n</think>\n' if enable_thinking is false else '' %}" + (
    UNCALLING.replace("TOOLS", "Write <tool_call> for any of ")
    .replace("m.content", "(off if m.role == 'assistant' else '') + m.content")
    .replace(r"assistant\n'", r"assistant\n' + off")
)

# Lists a turn's calls between two plain tags, and never shows past reasoning.
NEMOTRON = r"""
{%- if tools %}<SPECIAL_10>{{ tools | tojson }}{% endif %}
{%- for m in messages %}{{ '<SPECIAL_11>' + m.role + '\n' + m.content.split('</think>\n\n')[-1] }}
  {%- if m.tool_calls %}
    {{- '<TOOLCALL>' + m.tool_calls | map(attribute='function') | list | tojson + '</TOOLCALL>' }}
  {%- endif %}{{ '<SPECIAL_12>' if m.role == 'assistant' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<SPECIAL_11>assistant\n' }}
  {{- '<think></think>' if enable_thinking is false }}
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
    "qwen-coder": Family(QWEN_CODER, ["<|im_end|>"], (*_THINK, "<tool_call>", "</tool_call>")),
    "deepseek-v3": Family(
        DEEPSEEK.replace("CALL", _FENCED), ["<｜end▁of▁sentence｜>"], _DEEPSEEK_TOKENS
    ),
    "deepseek-v3.1": Family(
        DEEPSEEK.replace("CALL", _UNFENCED), ["<｜end▁of▁sentence｜>"], _DEEPSEEK_TOKENS
    ),
    "qwen3.5": Family(QWEN3_5, ["<|im_end|>"], (*_THINK, "<tool_call>", "</tool_call>")),
    "gemma4": Family(GEMMA4, _GEMMA4_TOKENS),
    "glm-4.5": Family(GLM.replace("BREAK", r"\n"), _GLM_ROLES, _GLM_TAGS),
    "glm-4.7": Family(GLM.replace("BREAK", ""), _GLM_ROLES, _GLM_TAGS),
    "lfm2": Family(
        UNCALLING.replace("TOOLS", "List of tools: "),
        ["<|im_end|>", "<|tool_call_start|>", "<|tool_call_end|>"],
    ),
    "smollm3": Family(
        SMOLLM3,
        ["<|im_end|>"],
        (*_THINK, "<tool_call>", "</tool_call>"),
    ),
    "nemotron": Family(NEMOTRON, ["<SPECIAL_12>", "<SPECIAL_11>", "<SPECIAL_10>"]),
    "harmony": Family(HARMONY, [f"<|{name}|>" for name in _HARMONY_TOKENS]),
}
REAL = {"smollm2": SMOLLM2_135M, "granite": GRANITE_MOE}
# Those that are left out differ too much for the shared tests, and have their own.
UNTYPED = ["qwen-coder", "qwen3.5", "glm-4.5", "glm-4.7"]
NAMES = [name for name in (*REAL, *FAMILIES) if name not in ("harmony", *UNTYPED)]


@functools.cache
def family_processor(name):
    checkpoint = Checkpoint.open(REAL.get(name, SMOLLM2_135M))
    if name in REAL:
        return TextProcessor.load(
            checkpoint.folder, checkpoint.config, checkpoint.generation_config
        )
    backend = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    return _stand_in(FAMILIES[name], backend)


@functools.cache
def bytewise_processor(name="smollm2"):
    """Give a stand-in whose tokens are single bytes, so that it needs no download."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # With the ids that SmolLM2 has.
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    families = FAMILIES | {"smollm2": Family(CHAT_TEMPLATE, ["<|im_end|>"])}
    return _stand_in(families[name], backend)


def _stand_in(family, backend):
    backend.add_special_tokens(family.special)
    backend.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in family.added])
    tokenizer = Tokenizer(backend, {"eos_token": family.special[0]})
    return TextProcessor.build(tokenizer, family.template, {}, {})
