"""SmolVLM and Idefics 3: Llama, some of whose tokens take their rows from a SigLIP tower."""

from dataclasses import replace

from rorqual.backends.ops import Ops, T
from rorqual.models.llama import Llama
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.smolvlm.config import Config
from rorqual.models.smolvlm.tiling import Tiling
from rorqual.models.smolvlm.tower import Tower
from rorqual.models.vision import read_beside


class SmolVlm(Llama):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = Config.read(checkpoint)
        shared = {
            "tie_word_embeddings": config.tie_word_embeddings,
            "quantization_config": checkpoint.config.get("quantization_config"),
        }
        text = replace(
            checkpoint,
            config=config.text_config | shared,
            find=lambda name: checkpoint.find(name.replace("model.", "model.text_model.", 1)),
            config_name="config.json's text_config",
        )
        super().__init__(text)
        self.tower = Tower(checkpoint, config, self.vocabulary.table.inputs)

    @staticmethod
    def image_layout(checkpoint: Checkpoint) -> Tiling:
        if not (checkpoint.folder / "chat_template.jinja").exists():
            read_beside(checkpoint, "chat_template.json")  # It may be the only template.
        return Tiling.read(checkpoint)

    def embed(self, ops: Ops[T]) -> T:
        return ops.input_embeddings(self.tower.width, otherwise=super().embed(ops))
