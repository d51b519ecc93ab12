"""The rules that split text into words for byte-level BPE. A file holds only its rule's name."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...] = ()  # Each splits the words that those before it made.
    then_as_gpt2: bool = False
    whole_words: bool = False  # A word that is a token skips the merges.
    adds_bos: bool = False  # Unless the file says otherwise.


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _plain(numbers: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_ENDINGS}|{_LEAD}[{letters}]+|{numbers}|{signs}|{_SPACES}"


def _cased(numbers: str, ending: str = "", only: str = "", after_signs: str = "/") -> str:
    """Make a pattern in which a capital starts a word. `only` narrows the sets of letters."""
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{_SPACES}"


_DEFAULT = (
    r"[\p{P}$+<=>^~|]+",
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    r"\p{N}+",
    "[0-9]{3}",
)
_DEEPSEEK = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_KIMI = r"\p{Han}+|" + _cased(_DIGITS, f"{_ENDINGS}?", r"&&[^\p{Han}]", after_signs="")

# By tokenizer.ggml.pre.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default": Splitting(_DEFAULT),
        "gpt-2 mpt olmo phi-2 granite-docling gigachat": Splitting(then_as_gpt2=True),
        "smollm refact starcoder codeshell exaone minerva-7b": Splitting((_DIGIT,), True),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting(
            (_plain(_DIGITS),), whole_words=True, adds_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": Splitting((_plain(_DIGITS),)),
        "glm4 glm5": Splitting((_plain(_DIGITS),), whole_words=True),
        "qwen2 deepseek-r1-qwen megrez": Splitting((_plain(_DIGIT),)),
        "qwen35": Splitting((_plain(_DIGIT, r"\p{L}\p{M}"),)),
        "tekken pixtral": Splitting((_cased(_DIGIT),), whole_words=True, adds_bos=True),
        "gpt-4o": Splitting((_cased(_DIGITS, f"{_ENDINGS}?"),)),
        "deepseek-v3": Splitting(_DEEPSEEK),
        "kimi-k2": Splitting((_KIMI,)),
    }.items()
    for name in names.split()
}
