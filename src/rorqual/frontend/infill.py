"""Fill in the middle: makes the prompt for a gap in a file, with the tokens that its model has."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from rorqual.frontend.templates.control import ControlTokens
from rorqual.frontend.tokenizer import Tokenizer


class File(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True, slots=True)
class Infill:
    """An infill is the text on both sides of a gap, and other files that may help to fill it."""

    prefix: str
    suffix: str
    files: Sequence[File] = ()


class InfillPrompt(NamedTuple):
    ids: list[int]
    files_end: int  # Prompts for other gaps share this many tokens.
    line_start: int  # Typing in the gap's line leaves this many as they are.


_PREFIX, _SUFFIX = "{prefix}", "{suffix}"
# The suffix comes first for the models that were trained in that order too. The prompt then ends
# at the cursor, and a keystroke changes only its last tokens.
_LAYOUTS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma
    # DeepSeek, whose bars are full-width.
    (
        "<\uff5cfim▁begin\uff5c>",
        _PREFIX,
        "<\uff5cfim▁hole\uff5c>",
        _SUFFIX,
        "<\uff5cfim▁end\uff5c>",
    ),
    ("<fim_prefix>", "<fim_suffix>", _SUFFIX, "<fim_middle>", _PREFIX),  # StarCoder, Granite 3
    ("▁<PRE>", "▁<SUF>", _SUFFIX, "▁<MID>", _PREFIX),  # CodeLlama
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A chat model's config may not count these among its end tokens.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "▁<EOT>", "[MIDDLE]")


@dataclass(frozen=True)
class InfillFormat:
    """This is one model's layout of an infill. Only the layout makes control tokens."""

    tokenizer: Tokenizer
    layout: Sequence[str]
    ids: dict[str, int]  # Of the layout's tokens, and of the optional ones that the model has.
    template_source: str  # The tokens that a chat template writes are control tokens here too.

    @classmethod
    def find(cls, tokenizer: Tokenizer, template_source: str) -> Self | None:
        for layout in _LAYOUTS:
            needed = set(layout) - {_PREFIX, _SUFFIX}
            ids = {
                spelling: id_
                for spelling in (*needed, *_REPOSITORY, *_SEPARATORS, *_ENDS)
                if (id_ := tokenizer.backend.token_to_id(spelling)) is not None
            }
            if needed <= ids.keys():
                return cls(tokenizer, layout, ids, template_source)
        return None

    @property
    def stop_tokens(self) -> frozenset[int]:
        """Any of its tokens means that the model has left the gap."""
        return frozenset(self.ids.values())

    def encode(self, infill: Infill, limit: int) -> InfillPrompt:
        texts = [infill.prefix, infill.suffix, *(text for file in infill.files for text in file)]
        self.tokenizer.refuse_enormous("".join(texts), limit)
        ids = [*self._opening, *self._files(infill.files)]
        files_end = line_start = len(ids)
        for part in self.layout:
            if part == _PREFIX:
                prefix, pieces = self._text(infill.prefix), self.tokenizer.pieces
                breaks = (at for at in reversed(range(len(prefix))) if b"\n" in pieces[prefix[at]])
                line_start = len(ids) + next(breaks, 0)
                ids += prefix
            else:
                ids += self._continuation(infill.suffix) if part == _SUFFIX else [self.ids[part]]
        return InfillPrompt(ids, files_end, line_start)

    def _files(self, files: Sequence[File]) -> list[int]:
        """Encode the other files. They change least, so they come before all else."""
        repository, separator = (
            [self.ids[each] for each in spellings if each in self.ids][:1]
            for spellings in (_REPOSITORY, _SEPARATORS)
        )
        if not (files and separator):
            return [id_ for name, text in files for id_ in self._text(f"{name}\n{text}\n\n")]
        ids = repository and repository + self._continuation("project\n")
        for name, text in (*files, File("untitled", "")):  # The last is the one with the gap.
            ids += separator + self._continuation(f"{name}\n{text}")
        return ids

    def _text(self, text: str) -> list[int]:
        return self._controls.encode(self._controls.mark(text))

    def _continuation(self, text: str) -> list[int]:
        """Encode a text without the space that SentencePiece puts before a new one."""
        if self.tokenizer.pieces.leading_space:
            lead, ids = self._text("\n"), self._text(f"\n{text}")
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self._text(text)

    @cached_property
    def _opening(self) -> list[int]:
        """This is the BOS token, if the tokenizer adds one."""
        whole = self.tokenizer.encode("a", add_special=True)
        return whole[: whole.index(self.tokenizer.encode("a")[0])]

    @cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, " ".join([self.template_source, *self.ids]))
