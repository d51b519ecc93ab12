"""The network, the sampled vocabulary, the optimiser and calibration, each by itself."""

import dataclasses

import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from rorqual.train.calibration import calibrate, calibration_errors
from rorqual.train.examples import Example
from rorqual.train.fitting import Fitting
from rorqual.train.muon import orthogonalise
from rorqual.train.network import Drafter, DrafterConfig
from rorqual.train.objective import CandidateSampler
from rorqual.train.recipe import Recipe
from rorqual.train.replies import Reply
from rorqual.train.rounds import Rounds, markov_baseline, walk

SHAPE = DrafterConfig(
    vocab_size=50,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    block_size=3,
    markov_rank=8,
    mask_token_id=49,
    target_layer_ids=(0, 2),
    num_target_layers=4,
    max_position_embeddings=64,
)


def random_drafter():
    torch.manual_seed(0)
    drafter = Drafter(SHAPE, torch.randn(50, 32), torch.randn(50, 32)).requires_grad_(False)
    for weight in drafter.parameters():
        if weight.ndim == 1:
            weight += 0.3 * torch.randn_like(weight)
    return drafter


def test_a_block_is_qwen3s_layers_over_the_context_before_its_anchor_and_all_of_itself():
    drafter, features = random_drafter(), torch.randn(12, 64)
    config = transformers.Qwen3Config(**dataclasses.asdict(SHAPE), attn_implementation="eager")
    anchors, positions = torch.tensor([5, 7, 9]), torch.tensor([11, 1, 6])
    together = drafter(features, anchors, positions)
    for anchor, position, states in zip(anchors, positions, together, strict=True):
        context = drafter.hidden_norm(drafter.fc(features[:position]))
        x = drafter.embed_tokens(torch.tensor([anchor, 49, 49]))
        angles = qwen3.Qwen3RotaryEmbedding(config)(x, torch.arange(position + 3)[None])
        for ours in drafter.layers:
            layer = qwen3.Qwen3DecoderLayer(config, 0)
            layer.load_state_dict(ours.state_dict())
            rows = torch.cat([context, layer.input_layernorm(x)])[None]
            x = x + layer.self_attn(rows, angles, None)[0][0, position:]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        torch.testing.assert_close(states, drafter.norm(x))


@pytest.mark.slow
def test_it_learns_from_the_context_what_no_markov_head_can(tmp_path):
    """The tokens are random, but each one's features give away the one after the next."""
    torch.manual_seed(0)
    table, codes, examples = torch.randn(50, 32) / 4, torch.randn(8, 64), []
    sizes = torch.logspace(-1, 2, 64)  # As uneven as a real model's channels.
    for number in range(140):
        tokens = torch.randint(8, (24,))
        states = {"features": (codes[tokens.roll(-2)[:-1]] + 1) * sizes}
        states["final"] = 8 * table[tokens[4:]]
        safetensors.torch.save_file(states, path := tmp_path / str(number))
        examples.append(Example(Reply(tuple(tokens.tolist()), 3), path))
    drafter = Drafter(dataclasses.replace(SHAPE, num_hidden_layers=1), table, table)
    Fitting(drafter, examples[20:], Recipe(epochs=5)).run(tmp_path / "steps")
    replies = [example.reply for example in examples]
    assert markov_baseline(replies[20:], replies[:20], block=3) < 1.3
    assert walk(drafter, examples[:20], "test").survived[:, 0].mean() > 0.9


def test_a_sample_of_the_vocabulary_stands_for_all_of_it():
    torch.manual_seed(0)
    replies = [Reply(tuple(torch.randint(3000, (400,)).tolist()), 10) for _ in range(9)]
    vocabulary, masses = (
        CandidateSampler(replies, 20_000, 19_999),
        torch.rand(20_000) + torch.arange(20_000) / 1e4,
    )
    samples = [vocabulary.sample(torch.tensor(replies[0].tokens)) for _ in range(100)]
    sums = torch.stack([(masses[each.ids] * each.log_weights.exp()).sum() for each in samples])
    assert abs(sums.mean() / masses.sum() - 1) < 0.02
    assert len(samples[0].ids) < 2000
    assert {*replies[0].tokens, 19_999} <= set(samples[0].ids[: samples[0].certain].tolist())


def test_an_update_keeps_its_directions_and_evens_their_sizes():
    torch.manual_seed(0)
    left, right = torch.linalg.qr(torch.randn(24, 8))[0], torch.linalg.qr(torch.randn(8, 8))[0]
    core = left.T @ orthogonalise(left * torch.linspace(0.1, 5, 8) @ right) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < core.diag().min() <= core.diag().max() < 1.3


def test_calibration_mends_a_head_that_is_too_sure_of_the_first_draft_and_unevenly_sharp():
    drafter = random_drafter()
    head = drafter.confidence_head
    head.proj.weight[0, :4] = 0

    def rounds():
        inputs = 2.5 * torch.randn(6000, 3, 40)
        inputs[:, :, :4] = torch.tensor([[1.0], [0], [0]])  # An anchor's row is unlike a mask's.
        true = head(inputs) / torch.tensor([1, 0.4, 3]) - torch.tensor([1.5, 0, 0])
        return Rounds(inputs, (torch.rand(6000, 3) < true.sigmoid()).cumprod(1).sum(1), tokens=0)

    held_out, fresh = rounds(), rounds()
    assert min(calibration_errors(drafter, fresh)) > 0.05
    calibrate(drafter, held_out)
    assert max(calibration_errors(drafter, fresh)) < 0.02
    assert drafter.temperatures[1] < drafter.temperatures[0] < drafter.temperatures[2]


def test_the_baseline_walks_from_one_mistake_to_the_next():
    learned = [Reply((9, 1, 2, 3, 4, 5, 1, 2), 1)]
    # From 1: 2 and 3 are accepted, and the target adds 4. From 4: 5, and then 7. From 7: only 1.
    assert markov_baseline(learned, [Reply((9, 1, 2, 3, 4, 5, 7, 1), 1)], block=2) == 6 / 3
