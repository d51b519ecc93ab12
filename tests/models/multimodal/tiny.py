"""Tiny random Qwen3.5 and Gemma 4 with their towers, and what transformers makes of them."""

import asyncio
import json
import math
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import tokenizers
import torch
import transformers
from blake3 import blake3
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from rorqual.backends.opening import open_backend
from rorqual.core.options import EngineOptions
from rorqual.core.request import Image, Sampling
from rorqual.engine.encoder import Encoder
from rorqual.images.decoding import decode
from rorqual.models import Checkpoint, load_model
from rorqual.store.store import Store
from tests.checkpoints import WRAPPERS, write_tiny, write_tokenizer
from tests.driving import Driver, request_for
from tests.pictures import saved

IMAGE = 310  # The two ids after it are the tokens around an image.
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
GEMMA_TOKENS = ["<|image|>", "<|image>", "<image|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else 'SHOWN' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Heads of 24 channels are not whole blocks, as the published ones of 72 are not.
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "out_hidden_size": 128,
}
QWEN_PROCESSOR = {
    "size": {"shortest_edge": 16 * 64, "longest_edge": 90 * 64},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.2, 0.25],
}
# Every axis has a frequency that is high enough to matter.
MROPE = {"rope_theta": 30.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
QWEN_TEXT = {"rope_parameters": MROPE | {"rope_type": "default", "mrope_interleaved": True}}
GEMMA_TOWER = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "patch_size": 2,
    "position_embedding_size": 512,
}
GEMMA_PROCESSOR = {"patch_size": 2, "max_soft_tokens": 70}
UNIFIED = {"patch_size": 2, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 140}
LARGE = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
# The settings of the text model, the tower and the processor.
CASES = {
    "qwen3_5": (QWEN_TEXT, QWEN_TOWER, QWEN_PROCESSOR),
    "qwen3_5_moe": (QWEN_TEXT, QWEN_TOWER, QWEN_PROCESSOR),
    "gemma4 small": ({}, GEMMA_TOWER | {"use_clipped_linears": True}, GEMMA_PROCESSOR),
    "gemma4 large": (LARGE, GEMMA_TOWER | {"standardize": True}, GEMMA_PROCESSOR),
    "gemma4_unified": ({}, UNIFIED, GEMMA_PROCESSOR),
}


def write_case(folder, case, *, original_names=True, **tower_changes):
    wrapper, (text_settings, tower, processor) = case.split()[0], CASES[case]
    written = write_tiny(folder / "text", WRAPPERS[wrapper][0], **text_settings)
    text = transformers.AutoModelForCausalLM.from_pretrained(written)
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config=text.config,
        vision_config=tower | tower_changes,
        tie_word_embeddings=text.config.tie_word_embeddings,
        image_token_id=IMAGE,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(1)
    for name, weight in whole.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 0:  # A bound, which clips a good share of the values.
            weight.fill_((1.3 + 0.2 * noise) * (-1 if name.endswith("min") else 1))
        elif weight.ndim == 1:
            weight.copy_(
                (0.3 * noise + (not name.endswith("bias"))) / (3 if "q_norm" in name else 1)
            )
        else:
            inputs = 4 if "pos" in name else math.prod(weight.shape[1:])
            weight.copy_(1.5 * noise / math.sqrt(inputs))
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.to(torch.bfloat16).save_pretrained(folder, save_original_format=original_names)

    is_qwen = wrapper.startswith("qwen")
    write_tokenizer(folder, IMAGE)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(QWEN_TOKENS if is_qwen else GEMMA_TOKENS)
    tokenizer.add_tokens([f"w{i}" for i in range(IMAGE + 3, 320)])
    tokenizer.save(str(folder / "tokenizer.json"))
    shown = "<|vision_start|><|image_pad|><|vision_end|>" if is_qwen else "<|image|>"
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("SHOWN", shown))
    if is_qwen:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    else:
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    return folder


def image_of(pixels, coarse=False):
    digest = blake3(bytes([coarse]) + (file := saved(pixels))).digest()
    return Image(file=file, coarse=coarse, digest=digest, width=pixels.width, height=pixels.height)


def their_processor(case, **changes):
    kind = Qwen2VLImageProcessorPil if case.startswith("qwen") else Gemma4ImageProcessorPil
    return kind(**CASES[case][2] | changes)


def their_inputs(case, images):
    inputs = their_processor(case)([decode(each.file) for each in images], return_tensors="pt")
    inputs = {name: each for name, each in inputs.items() if name != "num_soft_tokens_per_image"}
    if case == "gemma4_unified":  # Its own processor needs torchvision. It also joins the patches.
        joined = torch.zeros(len(images), 70, 108), torch.full((len(images), 70, 2), -1)
        for patches, places, cells, corners in zip(*inputs.values(), *joined, strict=True):
            across, down = ((places.max(0).values + 1) // 3).tolist()
            split = patches[: 9 * across * down].reshape(down, 3, across, 3, 2, 2, 3)
            cells[: across * down] = split.permute(0, 2, 1, 4, 3, 5, 6).reshape(-1, 108)
            corners[: across * down] = places[(places % 3 == 0).all(1)] // 3
        return dict(zip(inputs, joined, strict=True))
    return inputs


def their_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@torch.inference_mode()
def their_outputs(model, case, tokens, images, **options):
    ids = torch.tensor([tokens])
    kinds = (ids == IMAGE).long()
    if case == "gemma4_unified":
        # Its `generate` masks as Gemma 4 does, but `forward` unmasks the global layers too.
        embedded = model.get_input_embeddings()(ids)
        masks = model.create_masks_for_generate(model.config, embedded, None, None, None, kinds)
        options["attention_mask"] = masks
    return model(ids, **their_inputs(case, images), mm_token_type_ids=kinds, **options)


def distance(ours, theirs):
    """The largest over rows, as a share of the row's length."""
    theirs = np.asarray(theirs)
    return max(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))


class Opened:
    def __init__(self, model, backend, weights):
        self.backend, self.layout = backend, model.tower.layout
        self.encoder = Encoder.open(model.tower, backend, weights, Store().metadata)

    def request(self, *pieces, max_tokens=12, **fields):
        """Make a request of lists of tokens and of pixels. No reply holds an image's token."""
        prompt, images = [], []
        for piece in pieces:
            if isinstance(piece, list):
                prompt += piece
                continue
            count = self.layout.spell(image := image_of(piece)).count(self.layout.token)
            first = len(prompt) + 1
            images.append(replace(image, positions=list(range(first, first + count))))
            prompt += [IMAGE + 1, *[IMAGE] * count, IMAGE + 2]
        sampling = Sampling(seed=3, logit_bias={IMAGE: -100})
        return request_for(prompt, max_tokens, sampling, images=images, **fields)

    def embeddings(self, request):
        return asyncio.run(self.encoder.embeddings(request))

    def serve(self, request, driver=None, change=lambda embedding: embedding):
        driver = driver or Driver(self.backend)
        reply = driver.add(request, list(map(change, self.embeddings(request))))
        driver.run()
        return reply


@contextmanager
def opened(folder, backend="cpu", weights="stored", threads=2, device="cpu"):
    model = load_model(Checkpoint.open(str(folder)))
    options = EngineOptions(
        backend=backend, device=device, weights=weights, threads=threads, memory=2**25
    )
    head = model.mtp_head() if hasattr(model, "mtp_head") else None
    with closing(open_backend(model, options, head)) as running:
        ours = Opened(model, running, weights)
        with closing(ours.encoder):
            yield ours
