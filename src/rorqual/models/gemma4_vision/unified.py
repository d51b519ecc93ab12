"""The unified Gemma 4 has no transformer for images: each cell's pixels are projected to a row."""

from collections.abc import Iterator, Sequence

from rorqual.backends.ops import Matrix, Ops, T
from rorqual.backends.step import Backend, Floats
from rorqual.core.options import WeightFormat
from rorqual.core.request import Image
from rorqual.models.gemma4_vision.sizing import CellConfig, Sizing
from rorqual.models.gemma4_vision.tower import Connector, position_embeddings
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import flattened
from rorqual.models.rope import Count
from rorqual.models.towers import LayerNorm, Table, load_unrounded, map_rows, squares
from rorqual.models.vision import Placement

_NAME, _EPSILON = "model.vision_embedder", 1e-5
# What transformers calls the published modules, and may save them as.
_RENAMED = {
    "embed_vision.embedding_projection": "embed_vision.multimodal_embedder.embedding_projection",
    "vision_embedder.": "embed_vision.",
}


class VisionConfig(CellConfig, frozen=True):
    mm_embed_dim: Count = 3840
    mm_posemb_size: Count = 1120

    @property
    def longest_side(self) -> int:
        return self.mm_posemb_size


class CellEmbedding:
    def __init__(self, weights: Checkpoint, pixels: int, width: int) -> None:
        self.before = LayerNorm(weights, f"{_NAME}.patch_ln1", pixels, _EPSILON)
        self.matrix = weights.linear(pixels, {f"{_NAME}.patch_dense": width}, bias=True)
        self.after = LayerNorm(weights, f"{_NAME}.patch_ln2", width, _EPSILON)

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        x = self.before(ops, ops.input_embeddings(self.matrix.inputs))
        return [self.after(ops, ops.linear(x, self.matrix))]


class NormedConnector(Connector):
    def __init__(self, weights: Checkpoint, inputs: int, width: int, epsilon: float) -> None:
        super().__init__(weights, inputs, width, epsilon)
        self.before = LayerNorm(weights, f"{_NAME}.pos_norm", inputs, _EPSILON)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return super().__call__(ops, self.before(ops, x))


class Embedder:
    config_type = VisionConfig
    first_tensors: tuple[str, ...] = (f"{_NAME}.pos_embedding", "model.embed_vision.pos_embedding")

    def __init__(
        self, weights: Checkpoint, layout: Sizing, width: int, placement: Placement
    ) -> None:
        config = layout.config
        assert isinstance(config, VisionConfig)
        self.layout, self.width, self.placement = layout, width, placement
        if not weights.find(self.first_tensors[0]):
            weights = weights.renamed(_RENAMED)
        inner = config.mm_embed_dim
        self.cells = CellEmbedding(weights, 3 * layout.side**2, inner)
        table = weights.tensor(f"{_NAME}.pos_embedding", config.mm_posemb_size, 2, inner)
        self.positions = Table(Matrix((flattened(table),)))
        self.connector = NormedConnector(weights, inner, width, config.rms_norm_eps)

    def load(self, backend: Backend, weights: WeightFormat | None) -> "LoadedEmbedder":
        return LoadedEmbedder(self, backend)


class LoadedEmbedder:
    def __init__(self, tower: Embedder, backend: Backend) -> None:
        self.width, self.layout, self.placement = tower.width, tower.layout, tower.placement
        networks = (tower.cells, tower.positions, tower.connector)
        runners = [load_unrounded(backend, each, self.layout.most_tokens) for each in networks]
        self._cells, self._positions, self._connector = runners
        ids = " ".join(runner.numerics_id for runner in runners)
        self.numerics = f"{ids} {self.layout} {self.placement}"

    def encode(self, image: Image) -> Iterator[Floats]:
        across, down = self.layout.cells(image)
        x = map_rows(self._cells, squares(self.layout.pixels(image), self.layout.side))
        x += position_embeddings(self._positions, range(0, 2 * across, 2), range(1, 2 * down, 2))
        yield map_rows(self._connector, x)
