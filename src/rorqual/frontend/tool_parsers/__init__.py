"""A tool parser reads, writes and constrains tool calls as one family of models spells them.

To add one, subclass `ToolParser` in a file here, and list it in `TOOL_PARSERS`.
"""

from rorqual.frontend.tool_parsers.base import ToolParser
from rorqual.frontend.tool_parsers.deepseek import DeepSeekToolParser
from rorqual.frontend.tool_parsers.dsml import DsmlToolParser
from rorqual.frontend.tool_parsers.gemma4 import Gemma4ToolParser
from rorqual.frontend.tool_parsers.glm import GlmToolParser
from rorqual.frontend.tool_parsers.harmony import HarmonyToolParser
from rorqual.frontend.tool_parsers.json_calls import JsonToolParser
from rorqual.frontend.tool_parsers.mistral import MistralToolParser
from rorqual.frontend.tool_parsers.pythonic import PythonicToolParser
from rorqual.frontend.tool_parsers.qwen_coder import QwenCoderToolParser

HERMES = JsonToolParser("hermes", ("<tool_call>",), closer="</tool_call>", padding="\n")
HARMONY = HarmonyToolParser()
GEMMA4 = Gemma4ToolParser()
DEEPSEEK_V3 = DeepSeekToolParser("deepseek-v3", fenced=True)
DEEPSEEK_V3_1 = DeepSeekToolParser("deepseek-v3.1", fenced=False)

# Where a template's source is the only evidence, the first whose opener or clue it has is taken.
TOOL_PARSERS: tuple[ToolParser, ...] = (
    DsmlToolParser("dsml", " calls", " "),
    DsmlToolParser("dsml-v4", "tool_calls"),
    DsmlToolParser("dsml-v3.2", "function_calls"),
    # Granite 3.1 is told to write the token, but mostly writes the tag.
    JsonToolParser("granite", ("<|tool_call|>", "<tool_call>"), listed=True),
    HERMES,
    QwenCoderToolParser(),
    GlmToolParser(),
    GEMMA4,
    PythonicToolParser(),
    JsonToolParser("nemotron", ("<TOOLCALL>",), closer="</TOOLCALL>", listed=True),
    DEEPSEEK_V3_1,
    DEEPSEEK_V3,
    JsonToolParser("mistral", ("[TOOL_CALLS]",), listed=True),
    MistralToolParser(),
    JsonToolParser("llama3", ("<|python_tag|>",), arguments_key="parameters", bare=True),
)
