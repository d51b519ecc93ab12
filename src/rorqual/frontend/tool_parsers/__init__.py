"""The ways in which models spell tool calls. Each is written, read and enforced in one place."""

from rorqual.frontend.tool_parsers.base import ToolParser
from rorqual.frontend.tool_parsers.deepseek import DeepSeekCalls
from rorqual.frontend.tool_parsers.dsml import Dsml
from rorqual.frontend.tool_parsers.harmony import Harmony
from rorqual.frontend.tool_parsers.json_calls import JsonCalls
from rorqual.frontend.tool_parsers.named_calls import NamedCalls
from rorqual.frontend.tool_parsers.tagged_calls import TaggedCalls

HERMES = JsonCalls("hermes", ("<tool_call>",), closer="</tool_call>", padding="\n")
HARMONY = Harmony()
DEEPSEEK_V3 = DeepSeekCalls("deepseek-v3", fenced=True)
DEEPSEEK_V3_1 = DeepSeekCalls("deepseek-v3.1", fenced=False)

# Where a template's source is the only evidence, the first whose opener it mentions is taken.
TOOL_PARSERS: tuple[ToolParser, ...] = (
    Dsml("dsml", " calls", " "),
    Dsml("dsml-v4", "tool_calls"),
    Dsml("dsml-v3.2", "function_calls"),
    # Granite 3.1 is told to write the token, but mostly writes the tag.
    JsonCalls("granite", ("<|tool_call|>", "<tool_call>"), listed=True),
    HERMES,
    TaggedCalls(),
    DEEPSEEK_V3_1,
    DEEPSEEK_V3,
    JsonCalls("mistral", ("[TOOL_CALLS]",), listed=True),
    NamedCalls(),
    JsonCalls("llama3", ("<|python_tag|>",), arguments_key="parameters", bare=True),
)
