"""DeepSeek-V4.1: four residual streams, sparse attention over shared caches, experts and Engram."""

from dataclasses import replace

from rorqual.backends.ops import Ops, Outputs, T
from rorqual.models.blocks import read_norm
from rorqual.models.deepseek_v41.attention import Shared
from rorqual.models.deepseek_v41.config import Config
from rorqual.models.deepseek_v41.drafter import Drafter
from rorqual.models.deepseek_v41.engram import Engram, read_classes
from rorqual.models.deepseek_v41.layer import Layer, Streams
from rorqual.models.deepseek_v41.sizing import Sizing
from rorqual.models.deepseek_v41.tower import Tower
from rorqual.models.loaders.checkpoint import Checkpoint


class DeepseekV41:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = Config.read(replace(checkpoint, config=Config.flatten(checkpoint.config)))
        classes = read_classes(checkpoint, config) if config.engram_layer_ids else []
        self.config = config
        self.vocab_size = config.vocab_size
        self.max_context = config.max_position_embeddings
        self.table = checkpoint.linear(config.hidden_size, {"embed": config.vocab_size})
        experts = (config.n_routed_experts, config.num_experts_per_tok)
        self.layers = [
            Layer(checkpoint, config, f"layers.{i}", i, *experts)
            for i in range(config.num_hidden_layers)
        ]
        self.engrams = {i: Engram(checkpoint, config, i, classes) for i in config.engram_layer_ids}
        self.norm = read_norm(checkpoint, config, "norm")
        self.head = checkpoint.linear(config.hidden_size, {"head": config.vocab_size})
        # Conversions often drop the drafter's weights and keep its settings.
        drafts = config.has_drafter and checkpoint.find("mtp.0.main_norm.weight")
        self.drafter = Drafter(checkpoint, config, self.table, self.head) if drafts else None
        if sizing := self.image_layout(checkpoint):
            self.tower = Tower(checkpoint, sizing, config.hidden_size)
            for i in range(config.num_hidden_layers):  # Only a text model may lack these.
                checkpoint.tensor(f"layers.{i}.ffn.gate.bias_vl", config.n_routed_experts)

    @staticmethod
    def image_layout(checkpoint: Checkpoint) -> Sizing | None:
        return Sizing.read(checkpoint)

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        x = ops.input_embeddings(self.config.hidden_size, otherwise=ops.embed(self.table))
        streams, shared, layers = Streams.start(ops, x, self.config.hc_mult), Shared[T](), []
        for index, layer in enumerate(self.layers):
            if engram := self.engrams.get(index):
                streams = replace(streams, rows=engram(ops, streams.rows))
            streams = layer(ops, streams, shared)
            layers.append(streams.rows)
        final = ops.rms_norm(streams.merged(ops), *self.norm)
        return Outputs(ops.linear(final, self.head), final, layers)
