"""Qwen3.5 and Gemma 4 see images as transformers does, from the pixels to the logits."""

import json
import logging
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from rorqual.core.errors import StartupError
from rorqual.core.request import Image
from rorqual.models import Checkpoint, family_of, load_model
from rorqual.models.loaders.safetensors import INDEX
from rorqual.models.towers import squares
from tests.checkpoints import FAMILIES, write_tiny
from tests.driving import Driver, drafting, random_tokens, verify_up_to
from tests.models.multimodal.tiny import (
    CASES,
    QWEN_TEXT,
    distance,
    image_of,
    opened,
    their_inputs,
    their_model,
    their_outputs,
    write_case,
)
from tests.pictures import drawn

pytestmark = pytest.mark.slow

WIDE, TALL = drawn(150, 64), drawn(21, 40, seed=1)  # Qwen shrinks one, and enlarges the other.
# The first image crosses the end of a span of keys, and the last is longer than a window.
PIECES = random_tokens(225), WIDE, random_tokens(9, 1), TALL, random_tokens(5, 2)
TOLERANCE = 1e-3  # Keys and values are rounded to 16 bits.


def layout_of(folder):
    checkpoint = Checkpoint.open(str(folder))
    return family_of(checkpoint).image_layout(checkpoint)


def edited(source, folder, file, change):
    """Copy a checkpoint, and change one of its JSON files."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    change(settings := json.loads((folder / file).read_text()))
    (folder / file).write_text(json.dumps(settings))
    return folder


def logits_error(folder, case, backend="cpu", served=None, **options):
    with opened(served or folder, backend) as ours:
        reply = ours.serve(request := ours.request(*PIECES), **options)
    tokens = [*request.prompt, *reply.ids[:-1]]
    theirs = their_outputs(their_model(folder), case, tokens, request.images).logits[0]
    logits = np.array([np.frombuffer(token.logits, np.float32) for token in reply.tokens])
    return distance(logits, theirs[len(request.prompt) - 1 :])


@pytest.mark.parametrize("pixels", [WIDE, TALL, drawn(64, 48)])
def test_patches_are_those_of_transformers_bit_for_bit(written, pixels):
    image = image_of(pixels)
    ours = squares(layout_of(written("qwen3_5")).patches(image), 2).reshape(-1, 3, 1, 16)
    theirs = their_inputs("qwen3_5", [image])["pixel_values"].reshape(-1, 3, 2, 16)
    np.testing.assert_array_equal(ours.repeat(2, axis=2), theirs)
    ours = squares(layout_of(written("gemma4 large")).pixels(image), 2).reshape(-1, 12)
    [theirs], [places] = their_inputs("gemma4 large", [image]).values()
    np.testing.assert_array_equal(ours, theirs[places[:, 0] >= 0])


def test_grids_are_those_of_transformers_and_always_within_their_bound(written):
    qwen, gemma = (layout_of(written(case)) for case in ("qwen3_5", "gemma4 large"))
    # As they are published.
    qwen = replace(
        qwen,
        config=type(qwen.config)(),
        processor=type(qwen.processor)(size=type(qwen.processor.size)(65536, 16777216)),
    )
    gemma = replace(gemma, config=type(gemma.config)(), processor=type(gemma.processor)())
    rng = random.Random(0)
    sizes = [[int(2 ** rng.uniform(0, 16)) for _ in "wh"] for _ in range(3000)]
    for width, height in [*sizes, (1920, 1080), (1, 1), (65535, 1), (1, 65535)]:
        for coarse, for_qwen, for_gemma in (False, 1280, 280), (True, 256, 70):
            image = Image(file=b"", digest=b"", width=width, height=height, coarse=coarse)
            down, across = get_aspect_ratio_preserving_size(height, width, 16, 9 * for_gemma, 3)
            assert gemma.cells(image) == (across // 48, down // 48)
            assert 0 < np.prod(qwen.cells(image)) <= for_qwen
            if max(width, height) <= 200 * min(width, height):  # It refuses the others.
                down, across = smart_resize(height, width, 32, 65536, for_qwen * 32**2)
                assert qwen.cells(image) == (across // 32, down // 32)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("weights", "tolerance"), [("stored", TOLERANCE), ("q8", 0.06)])
def test_the_tower_agrees(written, case, weights, tolerance):
    with opened(written(case), weights=weights) as ours:
        embeddings = ours.embeddings(request := ours.request(WIDE, TALL))
    with torch.inference_mode():
        theirs = their_model(written(case)).get_image_features(**their_inputs(case, request.images))
    for each, rows in zip(embeddings, theirs.pooler_output, strict=True):
        assert distance(each.rows, rows) < tolerance


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_logits_agree(written, case, backend):
    assert logits_error(written(case), case, backend) < TOLERANCE


def test_the_unified_model_may_have_the_names_that_transformers_gives_it(tmp_path):
    folder = write_case(tmp_path, "gemma4_unified", original_names=False)
    assert logits_error(folder, "gemma4_unified") < TOLERANCE


@pytest.mark.parametrize(
    ("case", "mistake"),
    [
        ("qwen3_5", lambda each: replace(each, columns=0)),
        ("qwen3_5", lambda each: replace(each, columns=len(each.rows) // each.columns)),
        ("gemma4 small", lambda each: replace(each, token=None)),
        ("gemma4 small", lambda each: replace(each, bidirectional=True)),
        ("gemma4 large", lambda each: replace(each, bidirectional=False)),
        ("gemma4_unified", lambda each: replace(each, rows=each.rows[::-1].copy())),
    ],
)
def test_a_misplaced_image_shows(written, case, mistake):
    assert logits_error(written(case), case, change=mistake) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("case", "mistake"),
    [
        ("qwen3_5", {"rope_parameters": {"rope_theta": 100.0}}),
        ("gemma4 small", {"use_clipped_linears": False}),
        ("gemma4 large", {"standardize": False}),
        ("gemma4 large", {"rope_parameters": {"rope_theta": 1e4}}),
    ],
)
def test_a_wrong_setting_shows(written, case, mistake, tmp_path):
    served = edited(
        written(case), tmp_path, "config.json", lambda c: c["vision_config"].update(mistake)
    )
    if "use_clipped_linears" in mistake:  # Unused bounds would be refused.
        weights = safetensors.torch.load((file := served / "model.safetensors").read_bytes())
        file.unlink()
        safetensors.torch.save_file({name: w for name, w in weights.items() if w.ndim}, file)
    assert logits_error(written(case), case, served=served) > 10 * TOLERANCE


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@torch.no_grad()
def test_the_mtp_head_follows_the_positions_of_images(written, backend, tmp_path, monkeypatch):
    """The reference is the last layer of a longer model, which is fed as the head is."""
    monkeypatch.setattr("rorqual.backends.drafts._LEAST_CHANCE", 0)
    monkeypatch.setattr("rorqual.backends.cpu.drafting._WEIGHTS", "stored")
    kinds = [*FAMILIES["qwen3_5_text"]["layer_types"], "full_attention"]
    longer = QWEN_TEXT | {"num_hidden_layers": 4, "layer_types": kinds, "seed": 1}
    donor = write_tiny(tmp_path / "donor", "qwen3_5_text", **longer)
    donor = transformers.AutoModelForCausalLM.from_pretrained(donor, dtype=torch.float32).model
    join = torch.randn(128, 256, generator=torch.Generator().manual_seed(2)) / 16
    head = {f"layers.0.{name}": each for name, each in donor.layers[3].state_dict().items()}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"{norm}.weight"] = donor.norm.weight.data.clone()
    file = shutil.copytree(written("qwen3_5"), tmp_path / "model") / "model.safetensors"
    weights = {f"mtp.{name}": each for name, each in (head | {"fc.weight": join}).items()}
    safetensors.torch.save_file(weights | safetensors.torch.load(file.read_bytes()), file)

    with opened(file.parent, backend) as ours:
        rounds, draft = [], ours.backend.draft

        def watched(anchors):
            rounds.extend(zip(anchors, blocks := draft(anchors), strict=True))
            return blocks

        ours.backend.draft = watched
        request = ours.request([5, 6], WIDE, [7])
        reply = ours.serve(request, Driver(ours.backend, speculation=drafting(verify_up_to(3))))
        if backend == "cpu":  # Plain PyTorch promises no bits.
            assert reply.tokens == ours.serve(request).tokens
        [image] = ours.embeddings(request)
    (anchor, block), model = rounds[0], their_model(written("qwen3_5"))
    known = [*request.prompt, *reply.ids][: anchor.position + 1]
    states = their_outputs(model.model, "qwen3_5", known[:-1], request.images).last_hidden_state
    before, ids = torch.cat([0 * states[:, :1], states], 1), torch.tensor([known + block.tokens])
    embedded, kinds = model.get_input_embeddings()(ids), torch.zeros_like(ids)
    embedded[0, image.positions], kinds[0, image.positions] = torch.tensor(image.rows), 1
    grid = their_inputs("qwen3_5", request.images)["image_grid_thw"]
    positions, _ = model.model.get_rope_index(ids, kinds, grid)
    for layer in donor.layers[:-1]:
        layer.register_forward_hook(lambda _, args, out: args[0])
    assert len(block.tokens) == 3
    for token, confidence in zip(block.tokens, block.confidences, strict=True):
        count = before.shape[1]
        joined = torch.cat([donor.norm(embedded[:, :count]), donor.norm(before)], -1) @ join.T
        outputs = donor(inputs_embeds=joined, position_ids=positions[..., :count])
        before = torch.cat([before, outputs.last_hidden_state[:, -1:]], 1)
        expected = model.lm_head(before[0, -1]).softmax(0)[token].item()
        assert confidence == pytest.approx(expected, rel=0.03)  # States pass on as bfloat16.


@pytest.mark.parametrize(
    ("case", "place", "name", "value"),
    [
        ("qwen3_5", "vision_config", "deepstack_visual_indexes", [1]),
        ("qwen3_5", "vision_config", "hidden_act", "silu"),
        ("qwen3_5", "vision_config", "in_channels", 4),
        ("qwen3_5", "vision_config.rope_parameters", "rope_type", "yarn"),
        ("qwen3_5", "text_config.rope_parameters", "mrope_interleaved", False),
        ("qwen3_5", "text_config.rope_parameters", "mrope_section", [4, 4]),
        ("qwen3_5", "", "do_resize", False),
        ("qwen3_5", "", "merge_size", 3),
        ("qwen3_5", "", "max_pixels", 2**30),
        ("gemma4 large", "vision_config", "attention_bias", True),
        ("gemma4 large", "vision_config", "hidden_activation", "silu"),
        ("gemma4 large", "text_config", "use_bidirectional_attention", "all"),
        ("gemma4 large", "image_processor", "max_soft_tokens", 100),
        ("gemma4 large", "image_processor", "pooling_kernel_size", 2),
        ("gemma4_unified", "image_processor", "max_soft_tokens", 280),
    ],
)
def test_a_setting_is_refused_by_name_before_the_weights(
    written, case, place, name, value, tmp_path
):
    def change(settings):
        for key in filter(None, place.split(".")):
            settings = settings[key]
        settings[name] = value

    files = {"": "preprocessor_config.json", "image_processor": "processor_config.json"}
    edited(written(case), tmp_path, files.get(place, "config.json"), change)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=name):
        load_model(Checkpoint.open(str(tmp_path)))


def test_max_pixels_lifts_the_bound_that_size_does_not(written, tmp_path):
    def tokens(**settings):
        file = "preprocessor_config.json"
        layout = layout_of(edited(written("qwen3_5"), tmp_path, file, lambda c: c.update(settings)))
        return np.prod(layout.cells(Image(file=b"", digest=b"", width=800, height=640)))

    assert tokens(size={"longest_edge": 2**24}) == 1280
    assert tokens(max_pixels=2**20) == 8000


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4 large"])
@pytest.mark.parametrize("dropped", ["processor", "tower", "tower and its index"])
def test_a_conversion_without_vision_is_a_text_model(written, case, dropped, tmp_path, caplog):
    file = shutil.copytree(written(case), tmp_path / "model") / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    if dropped == "processor":
        next(file.parent.glob("*processor_config.json")).unlink()
    else:
        weights = {name: each for name, each in weights.items() if ".vis" not in name}
        safetensors.torch.save_file(weights, file)
    if dropped != "tower":
        (file.parent / INDEX).write_text(
            json.dumps({"weight_map": dict.fromkeys(weights, file.name)})
        )
        assert layout_of(file.parent) is None
    with caplog.at_level(logging.WARNING):
        assert not hasattr(load_model(Checkpoint.open(str(file.parent))), "tower")
    assert "reads only text" in caplog.text
