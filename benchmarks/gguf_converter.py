"""Runs llama.cpp's converter on many tiny checkpoints, in a process with its own `gguf` package.

The arguments are llama.cpp's source folder, and then each conversion's arguments as a JSON list.
"""

import json
import sys
from pathlib import Path
from typing import Any


def as_published(hparams: dict[str, Any]) -> dict[str, Any]:
    """Spell a config as the published ones do, where transformers now writes it otherwise."""
    if hparams.get("model_type") == "gemma4_unified":
        hparams["audio_config"] = {"audio_embed_dim": 8}
        hparams["text_config"]["architectures"] = None
    if hparams.get("model_type") == "idefics3":
        hparams["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    if hparams.get("model_type") == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}
        pattern = "".join(letters[kind] for kind in hparams.pop("layers_block_type"))
        hparams |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if "E" not in pattern:
            for name in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
                del hparams[name]
    if hparams.get("model_type") == "qwen4_exp_text":
        kinds = hparams["layer_types"]
        hparams["layer_types"] = [k if k.startswith("linear") else "full_attention" for k in kinds]
    return hparams


def main() -> None:
    source, *conversions = sys.argv[1:]
    sys.path[:1] = [source, str(Path(source, "gguf-py"))]
    import convert_hf_to_gguf
    from conversion import base, gemma

    # The tiny tokenizers are byte-level, and lack the special tokens of the published ones.
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    base.TextModel._set_vocab_glm = gemma.Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2
    load = base.ModelBase.load_hparams
    base.ModelBase.load_hparams = staticmethod(lambda *a, **k: as_published(load(*a, **k)))
    for arguments in conversions:
        sys.argv[1:] = json.loads(arguments)
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    main()
