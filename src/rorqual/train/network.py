"""The DSpark drafter in PyTorch. Its parameters have the names of the published checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


@dataclass(frozen=True, slots=True, kw_only=True)
class DrafterConfig:
    """The drafter's sizes, under the names of config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    block_size: int
    markov_rank: int
    mask_token_id: int
    target_layer_ids: tuple[int, ...]
    num_target_layers: int
    max_position_embeddings: int
    rope_theta: float = 10000.0
    rms_norm_eps: float = 1e-6


@dataclass(frozen=True, slots=True)
class _Places:
    """Where a sequence's context and blocks lie, as attention needs it."""

    context: Tensor  # [tokens, 1, head_dim / 2]: angles.
    blocks: Tensor  # [anchors * block, 1, head_dim / 2]
    unseen: Tensor  # [anchors * block, tokens]: -inf for context from the row's anchor on.


class Attention(nn.Module):
    def __init__(self, shape: DrafterConfig) -> None:
        super().__init__()
        self.shape = shape
        queries = shape.num_attention_heads * shape.head_dim
        keys = shape.num_key_value_heads * shape.head_dim
        self.q_proj = nn.Linear(shape.hidden_size, queries, bias=False)
        self.k_proj = nn.Linear(shape.hidden_size, keys, bias=False)
        self.v_proj = nn.Linear(shape.hidden_size, keys, bias=False)
        self.o_proj = nn.Linear(queries, shape.hidden_size, bias=False)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.rms_norm_eps)
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.rms_norm_eps)

    def forward(self, x: Tensor, context: Tensor, places: _Places) -> Tensor:
        """Each block of x, [anchors, block, hidden], sees its context and all of itself."""
        rows, size = x.flatten(0, 1), self.shape.head_dim
        queries = _rotate(self.q_norm(self.q_proj(rows).unflatten(1, (-1, size))), places.blocks)
        queries = queries.view(*x.shape[:2], self.shape.num_key_value_heads, -1, size) * size**-0.5
        keys, values = self._keys_and_values(context, places.context)
        own_keys, own_values = (
            torch.unflatten(each, 0, x.shape[:2])
            for each in self._keys_and_values(rows, places.blocks)
        )
        # a: anchor, b and c: rows of its block, k: key head, g: its query heads, t: context token.
        unseen = places.unseen.view(*x.shape[:2], 1, -1)
        on_context = torch.einsum("abkgd,tkd->kabgt", queries, keys) + unseen
        on_block = torch.einsum("abkgd,ackd->kabgc", queries, own_keys)
        shares = torch.cat([on_context, on_block], -1).softmax(-1)
        mixed = torch.einsum("kabgt,tkd->abkgd", shares[..., : len(keys)], values)
        mixed = mixed + torch.einsum("kabgc,ackd->abkgd", shares[..., len(keys) :], own_values)
        return self.o_proj(mixed.flatten(2))

    def _keys_and_values(self, rows: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        heads = (self.shape.num_key_value_heads, self.shape.head_dim)
        keys = _rotate(self.k_norm(self.k_proj(rows).unflatten(1, heads)), angles)
        return keys, self.v_proj(rows).unflatten(1, heads)


class Mlp(nn.Module):
    def __init__(self, shape: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, shape: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.mlp = Mlp(shape)

    def forward(self, x: Tensor, context: Tensor, places: _Places) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, places)
        return x + self.mlp(self.post_attention_layernorm(x))


class MarkovHead(nn.Module):
    def __init__(self, shape: DrafterConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(shape.vocab_size, shape.markov_rank, sparse=True)
        self.markov_w2 = nn.Linear(shape.markov_rank, shape.vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    def __init__(self, shape: DrafterConfig) -> None:
        super().__init__()
        self.proj = nn.Linear(shape.hidden_size + shape.markov_rank, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.proj(inputs).squeeze(-1)


class Drafter(nn.Module):
    temperatures: Tensor  # Of the confidences, one for each draft position.
    frequent: Tensor  # For each token: whether it is scored for every request.

    def __init__(self, shape: DrafterConfig, embedding: Tensor, head: Tensor) -> None:
        """The two tables are the target's, [vocabulary, hidden], and are never trained."""
        super().__init__()
        self.shape = shape
        hidden = shape.hidden_size
        self.embed_tokens = _frozen(embedding)
        self.fc = nn.Linear(len(shape.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden, shape.rms_norm_eps)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.num_hidden_layers))
        self.norm = nn.RMSNorm(hidden, shape.rms_norm_eps)
        self.lm_head = _frozen(head)
        self.markov_head = MarkovHead(shape)
        self.confidence_head = ConfidenceHead(shape)
        self.register_buffer("temperatures", torch.ones(shape.block_size), persistent=False)
        self.register_buffer("frequent", torch.ones(len(head), dtype=torch.bool), persistent=False)

    def forward(self, features: Tensor, anchors: Tensor, positions: Tensor) -> Tensor:
        """The states, [anchors, block, hidden], for anchor tokens at positions of one sequence.

        `features` holds the outputs of the target's layers side by side, a row for each token from
        the first. An anchor sees the rows before its own position.
        """
        shape = self.shape
        tokens = torch.full((len(anchors), shape.block_size), shape.mask_token_id)
        tokens[:, 0] = anchors
        earlier = torch.arange(len(features))
        rows = positions[:, None] + torch.arange(shape.block_size)
        unseen = torch.where(earlier < positions[:, None], 0.0, -torch.inf)
        places = _Places(
            self.angles(earlier),
            self.angles(rows.flatten()),
            unseen.repeat_interleave(shape.block_size, 0),
        )
        context, x = self.hidden_norm(self.fc(features)), self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, context, places)
        return self.norm(x)

    def base_logits(self, states: Tensor) -> Tensor:
        return states @ self.lm_head.weight.T

    def markov_bias(self, previous: Tensor) -> Tensor:
        """Give what is added to the base logits of the token that follows each of `previous`."""
        return self.markov_head.markov_w2(self.markov_head.markov_w1(previous))

    def confidence_inputs(self, states: Tensor, previous: Tensor) -> Tensor:
        return torch.cat([states, self.markov_head.markov_w1(previous)], -1)

    def confidence_logits(self, states: Tensor, previous: Tensor) -> Tensor:
        return self.confidence_head(self.confidence_inputs(states, previous))

    def confidences(self, states: Tensor, previous: Tensor) -> Tensor:
        """Give [..., block]: the chance that a draft is accepted, if those before it are."""
        return (self.confidence_logits(states, previous) / self.temperatures).sigmoid()

    def draft(self, states: Tensor, anchors: Tensor, own: Sequence[Sequence[int]]) -> Tensor:
        """Give [anchors, 1 + block]: each anchor, and then the likeliest tokens in order.

        As in serving, they are among the frequent tokens and each anchor's `own`.
        """
        allowed = self.frequent.repeat(len(anchors), 1)
        for row, recent in zip(allowed, own, strict=True):
            row[list(recent)] = True
        ids, markov = allowed.any(0).nonzero()[:, 0], self.markov_head
        base = (states @ self.lm_head(ids).T).where(allowed[:, None, ids], -torch.inf)
        tokens, outputs = [anchors], markov.markov_w2.weight[ids]
        for logits in base.unbind(1):
            tokens.append(ids[(logits + markov.markov_w1(tokens[-1]) @ outputs.T).argmax(-1)])
        return torch.stack(tokens, 1)

    def angles(self, positions: Tensor) -> Tensor:
        size = self.shape.head_dim
        frequencies: Tensor = 1 / self.shape.rope_theta ** (torch.arange(0, size, 2) / size)
        return positions[:, None, None] * frequencies


def _frozen(table: Tensor) -> nn.Embedding:
    return nn.Embedding(len(table), table.shape[1], _weight=table, _freeze=True)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    (first, second), cos, sin = heads.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
