"""The choice among a repository's or a folder's GGUF files, which goes by their names alone."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePosixPath

_ENDING = re.compile(r"(-(\d{5})-of-(\d{5}))?\.gguf$", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![A-Z0-9])(UD-)?([IT]?Q\d(_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|(MX|NV)FP4(_MOE)?)(?![A-Z0-9])"
)
_COMPANION = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash)[-_./]", re.IGNORECASE)
# About 4.5 bits lose little. Failing those, more bits come before far fewer.
_FOR_MODELS = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K", "IQ4_XS", "IQ4", "MXFP4", "NVFP4", "Q4", "Q5_K_M", "Q5", "Q6"),
    *("Q8", "Q3_K_M", "Q3", "IQ3", "BF16", "F16", "F32", "Q2", "IQ2", "TQ", "IQ1", "Q1"),
)
_FOR_PROJECTORS = ("F16", "BF16", "F32", "Q8")


def first_part(file: str) -> str:
    return _ENDING.sub(lambda m: f"-00001-of-{m[3]}{m[0][-5:]}" if m[1] else m[0], file)


def parts(file: str) -> list[str]:
    """Name all the parts of a file, which is its only part unless it is split."""
    if not (ending := _ENDING.search(file)) or not ending[1]:
        return [file]
    numbers = range(1, int(ending[3]) + 1)
    return [f"{_stem(file)}-{number:05}-of-{ending[3]}{file[-5:]}" for number in numbers]


def models(files: Iterable[str]) -> list[str]:
    """Give the files that are models or their first parts, from the best default to the worst."""
    firsts = {first_part(file) for file in files if _ENDING.search(file)}
    return sorted((f for f in firsts if not _is_companion(f)), key=_ranking(_FOR_MODELS))


def quantisation(file: str) -> str:
    """Give the quantisation that a file's path names last, in capitals. It may name none."""
    found = [match[0] for match in _QUANTISATION.finditer(_stem(file).upper())]
    return re.sub(r"^FP", "F", found[-1]) if found else ""


def matching(files: Collection[str], choice: str) -> list[str]:
    """Give the models that a choice names most exactly, in any case. No choice names them all."""
    if not choice:
        return models(files)
    wanted = first_part(choice.rstrip("/")).lower()
    kind = re.sub(r"^FP", "F", choice.upper())
    if whole := [file for file in files if _ENDING.search(file) and file.lower() == wanted]:
        return [choice] if choice in whole else whole
    tests: list[Callable[[str], object]] = [
        lambda file: quantisation(file) == kind,
        lambda file: quantisation(file) == f"UD-{kind}",
        lambda file: re.search(rf"(^|[-_./]){re.escape(_stem(wanted))}$", _stem(file).lower()),
        lambda file: file.lower().startswith(f"{wanted}/"),
    ]
    candidates = models(files)
    found = next(filter(None, (list(filter(test, candidates)) for test in tests)), [])
    # Some repositories hold one model both whole and in parts.
    return [file for file in found if len(parts(file)) == 1 or f"{_stem(file)}.gguf" not in found]


def label(file: str, files: Collection[str]) -> str:
    """Give the shortest choice that names only this file."""
    kind = quantisation(file)
    return kind if kind and matching(files, kind) == [file] else file


def projectors(files: Iterable[str]) -> list[str]:
    found = (file for file in files if _ENDING.search(file) and "mmproj" in file.lower())
    return sorted(found, key=_ranking(_FOR_PROJECTORS))


def projector(model: str, files: Collection[str]) -> str | None:
    """Give the mmproj file that is named after a model, or after none if there is no other."""
    own, is_alone = _subject(model), len(set(map(_subject, models(files)))) == 1
    named = {file: _subject(file) for file in projectors(files)}
    tests: list[Callable[[str], object]] = [
        lambda subject: subject == own,
        lambda subject: subject and own and (subject in own or own in subject),
        lambda subject: is_alone and not (subject and own),
    ]
    return next((file for test in tests for file in named if test(named[file])), None)


def _is_companion(file: str) -> bool:
    """Tell the projectors, drafters and importance matrices that lie beside models."""
    return bool(_COMPANION.search(file)) or ("imatrix" in file.lower() and not quantisation(file))


def _stem(file: str) -> str:
    return _ENDING.sub("", file)


def _subject(file: str) -> str:
    """Give what a file's name says of its model, without punctuation or a quantisation."""
    name = _QUANTISATION.sub("", _stem(PurePosixPath(file).name).upper())
    return re.sub(r"MMPROJ|GGML|MODEL|[\W_]", "", name)


def _ranking(preferred: tuple[str, ...]) -> Callable[[str], tuple[int, int, str]]:
    def rank(file: str) -> tuple[int, int, str]:
        kind = quantisation(file).removeprefix("UD-")
        places = (place for place, start in enumerate(preferred) if kind.startswith(start))
        return next(places, len(preferred)), len(file), file

    return rank
