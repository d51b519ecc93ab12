"""Searches through recorded calls, of either back end, for what they hold."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from rorqual.backends.integrity import MappedFile
from rorqual.backends.weights import Matrix, Tensor

K = TypeVar("K")


def walk(argument: Any) -> Iterator[object]:
    """Give the argument and all that it holds, down to matrices and tensors."""
    yield argument
    if isinstance(argument, tuple | list):
        for each in argument:
            yield from walk(each)
    elif is_dataclass(argument) and not isinstance(argument, Matrix | Tensor):
        for field in fields(argument):
            yield from walk(getattr(argument, field.name))


def find(kind: type[K], within: object) -> list[K]:
    """Give each thing of a kind once, in order of first use."""
    return list(dict.fromkeys(each for each in walk(within) if isinstance(each, kind)))


def source_files(calls: object) -> set[Path]:
    """Give the files of the checkpoint that the calls' weights come from."""
    files: set[Path] = set()
    for each in walk(calls):
        if isinstance(each, MappedFile):
            files.add(each.path)
        elif isinstance(each, Matrix | Tensor):
            for tensor in (*each.parts, *each.biases) if isinstance(each, Matrix) else [each]:
                files.update(filter(None, (tensor.file, tensor.scales_file)))
    return files
