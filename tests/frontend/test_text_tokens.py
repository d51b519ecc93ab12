from rorqual.core.events import Token
from rorqual.frontend.markup import NO_MARKUP
from rorqual.frontend.text_tokens import TextTokens
from rorqual.prompt.parts import Reasoning, Text


def test_a_text_is_not_mistaken_for_the_same_words_in_the_reasoning():
    tokens = TextTokens(NO_MARKUP)
    steps = [("Yes", [Reasoning("Yes")]), ("</think", []), (">Yes", [Text("Yes")])]
    steps += [(", <", [Text(", ")]), ("b", [Text("<b")])]
    for number, (written, parts) in enumerate(steps):
        tokens.add(Token(number, -1.0), written)
        tokens.place(parts)
    reads = [tokens.read(characters, finished=False) for characters in (3, 3, 1)]
    assert [[(at, token.id) for at, token in read] for read in reads] == [
        [(0, 2)],
        [(3, 3)],
        [(6, 4)],
    ]
