"""Machines share cached KV on the strength of the numerics id, and so of KERNEL_VERSION.

No GPU is at hand to pin bits, so this pins the code that computes them.
"""

import ast
from pathlib import Path

from blake3 import blake3

from rorqual.backends.torch import backend

# After a change that can move a bit, raise KERNEL_VERSION. After any, replace the digest.
PINNED = (7, "4f3883173b37ebff")
ARITHMETIC = (
    "kernels/*.py",
    "plain/*.py",
    "formats.py",
    "operations.py",
    "packing.py",
    "planes.py",
    "planning.py",
)


def code_of(path):
    """Without comments, docstrings and layout."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def test_the_arithmetic_is_that_pinned_for_the_kernel_version():
    folder = Path(backend.__file__).parent
    paths = sorted(path for pattern in ARITHMETIC for path in folder.glob(pattern))
    digest = blake3("".join(map(code_of, paths)).encode()).hexdigest(8)
    assert (backend.KERNEL_VERSION, digest) == PINNED
