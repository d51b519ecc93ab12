"""Renders awkward conversations with each chat template in a folder, and says what goes wrong.

llama.cpp's repository has many, in models/templates.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import tokenizers

from rorqual.core.errors import RorqualError
from rorqual.frontend.conversation import Conversation, Message, Tool
from rorqual.frontend.text_processor import TextProcessor
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.prompt.parts import ToolCall

# A letter is a message: System, User, Assistant, a Call, a call with Text, two calls in Parallel,
# or a Result. In lower case it is empty.
PLAIN = ["SUAUAU", "SUCRAUCRAU", "UAU", "UCR"]
AWKWARD = [
    "S", "SAU", "AUAU", "SAAU", "UAAU", "UUAUU", "UaU", "uAU", "UAuAU", "SSUAU", "UASUAU", "UAUSAU",
    "UCRU", "SUCRUAU", "UCRUCRUAU", "UCRSAU", "UCU", "UCRCRAU", "UTRAU", "UTRTRU", "UPRRAU", "UPRU",
    "CRAU", "SCRU", "RU", "URAU", "UARAU", "UCRRAU", "UCrAU", "UCRaU", "UCRAAU",
]  # fmt: skip
TOOL = Tool("look", "Look.", {"type": "object", "properties": {"at": {"type": "string"}}})
_ROLES = {"S": "system", "U": "user", "R": "tool"} | dict.fromkeys("ACTP", "assistant")
_CONTROL = re.compile(r"<[|\uff5c][^<>\s'\"]*>|<[a-z_]+\|>|</?[a-z_:]+>|\[/?[A-Z_]{3,}\]")
_ROLE_NAME = re.compile("system|developer|user|assistant|chatbot|model|tool|ipython", re.IGNORECASE)
_WORD = re.compile(r"Word[A-Z]\d+x")


def conversation(letters: str) -> Conversation:
    messages = []
    for place, letter in enumerate(letters):
        word, kind = f"Word{letter}{place}x" if letter.isupper() else "", letter.upper()
        count = {"C": 1, "T": 1, "P": 2}.get(kind, 0)
        values = [f'{{"at": "WordV{place}{nth}x"}}' for nth in range(count)]
        calls = [ToolCall("", TOOL.name, value) for value in values]
        messages.append(Message(_ROLES[kind], "" if kind in "CP" else word, tool_calls=calls))
    return Conversation(messages, tools=[TOOL] if set("CTPR") & set(letters) else [])


def stand_in(source: str) -> TextProcessor:
    """Give the template a tokenizer of bytes, with all that looks like a control token in it."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", "</s>", *_CONTROL.findall(source)}))
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return TextProcessor.build(Tokenizer(backend, named), source, {}, {})


class Check:
    def __init__(self, processor: TextProcessor) -> None:
        self.processor, self.traits = processor, processor.require_chat().traits
        # The surroundings of each role's words, where the conversation needs no mending.
        self.usual = defaultdict(set)
        for letters in PLAIN:
            for word, surroundings in self.words(letters):
                self.usual[_ROLES.get(word[4])].add(surroundings)
        self.grows = not any(any(self.breaks(letters)) for letters in PLAIN)

    def text(self, letters: str, count: int | None = None) -> str:
        whole = conversation(letters)
        part = Conversation(whole.messages[:count], tools=whole.tools)
        return self.processor.tokenizer.decode(self.processor.encode_chat(part, 1 << 20))

    def words(self, letters: str) -> Iterator[tuple[str, tuple[str, str]]]:
        """Give each word with the last role named before it, and the next control token."""
        text = self.text(letters)
        for word in _WORD.finditer(text):
            named, closer = (
                _ROLE_NAME.findall(text[: word.start()]),
                _CONTROL.search(text, word.end()),
            )
            yield word[0], ("".join(named[-1:]).lower(), closer[0] if closer else "")

    def breaks(self, letters: str) -> Iterator[int]:
        """Give the turns whose prompts, up to their last word, do not begin the next prompt."""
        ends = [turn.start() for turn in re.finditer("(?<=[^Aa])[AaCTP]", letters)]
        for first, second in pairwise([*ends, len(letters)]):
            earlier = self.text(letters, first)
            said = max((word.end() for word in _WORD.finditer(earlier)), default=0)
            if not self.text(letters, second).startswith(earlier[:said]):
                yield first

    def faults(self, letters: str) -> Iterator[str]:
        try:
            found = list(self.words(letters))
            grows = not (self.grows and any(self.breaks(letters)))
        except RorqualError as error:
            yield f"refused ({str(error)[-60:]})"
            return
        if not grows:
            yield "an earlier prompt is rewritten"
        given, shown = _WORD.findall(repr(conversation(letters).messages)), [w for w, _ in found]
        if lost := set(given) - set(shown):
            yield f"lost {min(lost)}"
        # System text may be hoisted, and parallel calls may each stand before their result.
        elif [w for w in shown if w[4] in "UATR"] != [w for w in given if w[4] in "UATR"]:
            yield "out of order, or twice"
        for word, surroundings in found:
            # A template that lacks the role is shown system text and results as tagged user text.
            if word[4] in "UA" and surroundings not in self.usual[_ROLES[word[4]]]:
                others = {"user", "assistant", "tool"} - {_ROLES[word[4]]}
                if not self.traits.results:
                    others.discard("tool")
                if any(surroundings in self.usual[role] for role in others):
                    yield f"{word} has another role"


def faults_of(source: str) -> list[str]:
    try:
        check = Check(stand_in(source))
    except RorqualError as error:
        return [f"a plain conversation is refused ({str(error)[-80:]})"]
    return [f"{each}: {fault}" for each in (*PLAIN, *AWKWARD) for fault in check.faults(each)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.templates", description=__doc__)
    parser.add_argument("folder", type=Path)
    files = sorted(parser.parse_args().folder.glob("*.jinja"))
    faulty = {file: found for file in files if (found := faults_of(file.read_text("utf-8")))}
    for file, faults in faulty.items():
        print(f"{file.stem}: {len(faults)}, such as {'; '.join(faults[:3])}")
    print(f"{len(files) - len(faulty)} of {len(files)} templates pass {len(AWKWARD)} conversations")


if __name__ == "__main__":
    main()
