"""Chooses the tile for a product or for attention, among those that change no bit.

Tensor cores add 16 products at a time to a sum, in the order of their inputs, whatever the tile
around them. No manual promises that, so `probing.py` checks it on the device at hand.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple, TypeVar

from rorqual.backends.torch.kernels.launching import INTERPRETED, blocks, gpu, padded
from rorqual.backends.torch.operands import HeadShape

T = TypeVar("T")


class Product(NamedTuple):
    """All that the choice of a product's tile depends on."""

    kind: str  # The weights' type.
    operands: str  # "BF16", "packed" or "TF32".
    maps: int
    outputs: int
    inputs: int
    grouped: bool
    pairs: int  # Of a row and a map, rounded up by `round_pairs`.


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    flipped: bool = False  # The weights are the first operand, which may stay in registers.


class AttentionTile(NamedTuple):
    height: int  # Pairs of a token and a query head.
    keys: int  # Unlike the others, this changes bits, so a shape's tiles all have the same.
    values: int
    warps: int
    stages: int


Tile = ProductTile | AttentionTile

# The first of each list defines the bits.
_PRODUCT_TILES = {
    "BF16": [
        ProductTile(64, 128, 64, 4, 4),
        ProductTile(16, 16, 256, 2, 4),
        ProductTile(16, 32, 256, 4, 4),
        ProductTile(16, 64, 128, 4, 4),
        ProductTile(64, 32, 128, 4, 6),
        ProductTile(64, 64, 128, 4, 4),
        ProductTile(64, 256, 64, 8, 4),
        ProductTile(128, 64, 64, 4, 5),
        ProductTile(128, 128, 64, 8, 4),
        ProductTile(128, 256, 64, 8, 4),
    ],
    "packed": [
        ProductTile(64, 64, 64, 4, 3, True),
        ProductTile(16, 64, 128, 4, 3, True),
        ProductTile(128, 128, 64, 8, 3, True),
    ],
    "TF32": [ProductTile(64, 64, 32, 4, 3)],
}
_LOADED_A_CYCLE, _MULTIPLIED_A_CYCLE = 24, 2048  # Numbers, and pairs of them, by one processor.
_WIDENED_A_CYCLE = 16
_FEW_ROWS = 256

rejected: set[Tile] = set()  # They give other bits on this device.
tuned: dict[Product, ProductTile] = {}
_forced: ContextVar[Tile | None] = ContextVar("tile", default=None)


def run_with(tile: Tile, work: Callable[[], T]) -> T:
    """Do some work with this tile in place of the usual choice."""
    token = _forced.set(tile)
    try:
        return work()
    finally:
        _forced.reset(token)


def round_pairs(pairs: int) -> int:
    """Round up to a power of two or, among large counts, to three quarters of one."""
    whole = padded(pairs, 8)
    return whole * 3 // 4 if 512 < pairs <= whole * 3 // 4 else whole


def for_product(product: Product) -> ProductTile:
    tile = _forced.get() or tuned.get(product)
    return tile if isinstance(tile, ProductTile) else _likeliest(product, len(rejected))


def product_tiles(operands: str) -> list[ProductTile]:
    """List the tiles that suit this device."""
    if INTERPRETED:  # Its sums go by the depth, and it holds all of a tile's products at once.
        return [
            tile._replace(depth=64)
            for tile in _PRODUCT_TILES[operands]
            if tile.rows * tile.columns <= 1 << 14
        ]
    tiles = []
    for tile in _PRODUCT_TILES[operands]:
        if tile.flipped and not gpu().is_roomy:  # Without wgmma, widening more would spill.
            tile = tile._replace(columns=64)
        stage_bytes = 2 * (tile.rows + tile.columns) * tile.depth
        tiles.append(tile._replace(stages=min(tile.stages, gpu().shared_bytes // stage_bytes)))
    return [tile for tile in tiles if tile.stages > 2 and tile not in rejected]


@cache
def _likeliest(product: Product, _rejections: int) -> ProductTile:
    """Give the tile that should be quickest: few waves of programs, each of them short."""
    maps = min(product.maps, product.pairs)
    rows = blocks(product.pairs, maps)
    if product.grouped and rows > 1:  # Some experts have more than their share.
        rows += rows // 3

    def cycles(tile: ProductTile) -> tuple[float, int]:
        programs = maps * blocks(rows, tile.rows) * blocks(product.outputs, tile.columns)
        loading = (min(rows, tile.rows) + tile.columns) / _LOADED_A_CYCLE
        widening = tile.columns / _WIDENED_A_CYCLE if product.operands == "packed" else 0
        each = max(loading, tile.rows * tile.columns / _MULTIPLIED_A_CYCLE + widening)
        return blocks(programs, gpu().processors) * each, tile.rows

    return min(product_tiles(product.operands), key=cycles)


def for_attention(shape: HeadShape, rows: int) -> AttentionTile:
    if isinstance(tile := _forced.get(), AttentionTile):
        return tile
    tiles = attention_tiles(shape)
    return tiles[0] if rows <= _FEW_ROWS else tiles[-1]


def attention_tiles(shape: HeadShape) -> list[AttentionTile]:
    """List the tile for few rows, which defines the bits, and any for many.

    A program holds two sums of its values in registers, and its queries in shared memory.
    """
    is_roomy = gpu().is_roomy
    if shape.value_dim > 128 and not is_roomy:
        return [AttentionTile(16, 16, 256, 4, 2)]
    if shape.value_dim > 128:
        values = 256 if gpu().capability < 100 else 128  # There, more would spill.
        return [AttentionTile(64, 32 if shape.dim <= 256 else 16, values, 8, 3)]
    if not is_roomy:
        return [AttentionTile(64, 32, 128, 8, 3)]
    if gpu().capability >= 100:  # There, warps can share a row. With fewer, its sums would spill.
        return [AttentionTile(64, 64, 128, 8, 3)]
    tiles = [AttentionTile(64, 64, 128, 4, 3), AttentionTile(128, 64, 128, 8, 3)]
    return [tile for tile in tiles if tile not in rejected]
