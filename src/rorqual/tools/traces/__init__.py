"""Request traces: when requests came, how long they were, and which prefixes they shared."""

from rorqual.tools.traces.json_lines import MOONCAKE_BLOCK_TOKENS
from rorqual.tools.traces.reading import read_trace
from rorqual.tools.traces.request import TracedRequest, TraceError

__all__ = ["MOONCAKE_BLOCK_TOKENS", "TraceError", "TracedRequest", "read_trace"]
