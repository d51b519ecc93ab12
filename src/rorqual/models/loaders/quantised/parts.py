"""The stored tensors of one quantised matrix."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from rorqual.backends.blocks import Array
from rorqual.backends.ops import Dtype, Tensor
from rorqual.core.errors import StartupError

Shape = tuple[int, ...]
SCALARS: tuple[Shape, ...] = ((), (1,), (1, 1))


@dataclass(frozen=True)
class Parts:
    """A matrix's codes, and the way to the tensors beside them."""

    find_stored: Callable[[str], Tensor | None]
    name: str  # That of the matrix as floats.
    codes: Tensor

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def find(self, part: str) -> Tensor | None:
        """Find a part by the name that it has beside a `weight`. It then counts as used."""
        return self.find_stored(self._name_of(part))

    def get(self, part: str, kinds: Collection[str], *shapes: Shape) -> Tensor:
        """Give a part that must be there, with one of these types and of any shapes given."""
        if not (found := self.find(part)):
            role = "zero points" if "zero" in part else "scales"
            raise self.refusal(f"lacks its {role}, {self._name_of(part)}")
        if found.dtype not in kinds or (shapes and found.shape not in shapes):
            wanted = " or ".join(kinds) + (f" of shape {list(shapes[0])}" if shapes else "")
            raise StartupError(
                f"{found.file}: tensor {found.name} is {found.dtype} of shape "
                f"{list(found.shape)}, but must be {wanted}"
            )
        return found

    def matrix_shape(self) -> tuple[int, int]:
        match self.codes.shape:
            case (rows, columns) if rows and columns:
                return rows, columns
        raise self.refusal(f"has shape {list(self.codes.shape)}, but must be a matrix")

    def check_inputs(self, inputs: int, block: int) -> None:
        if inputs % block:
            raise self.refusal(f"has {inputs} inputs, but its type needs a multiple of {block}")

    def refusal(self, fault: str) -> StartupError:
        return StartupError(f"{self.codes.file}: tensor {self.codes.name} {fault}")

    def _name_of(self, part: str) -> str:
        """Fused experts have no `weight` in their names, and nor have their parts."""
        if part.startswith("weight"):
            return self.name + part.removeprefix("weight")
        return f"{self.module}.{part}"


def joined(
    parts: Sequence[Tensor], shape: Shape, dtype: Dtype, join: Callable[..., Array]
) -> Tensor:
    """Describe the blocks that `join` makes of the parts' arrays. The codes come first."""

    def item(index: int) -> Tensor:
        own = [part.item(index) if part.item else part for part in parts]
        return joined(own, shape[1:], dtype, join)

    return replace(
        parts[0],
        shape=shape,
        dtype=dtype,
        read=lambda: join(*(part.read() for part in parts)),
        final=True,
        item=item if len(shape) > 2 else None,
        map=None,
        other_files=tuple(part.file for part in parts[1:]),
    )
