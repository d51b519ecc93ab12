"""Fine-tunes a model of transformers on its replies, and scores it on others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from rorqual.tools.vocab.schedule import Schedule
from rorqual.tools.vocab.traffic import Turn
from rorqual.train.progress import Progress
from rorqual.train.steps import Steps

_PASS_TOKENS = 2048  # In one forward pass, with padding, unless a single sequence has more.
_TABLE_RATE = 10  # New rows have further to go than the layers' weights.
_SAVE_MINUTES = 5


class Example(NamedTuple):
    """Turns that carry each other on, as one sequence."""

    ids: Tensor
    replies: Tensor  # For each token: its reply's number from 1, or 0 in a prompt.


@dataclass(frozen=True, slots=True)
class Quality:
    """How well a model predicts replies, in terms that do not depend on its tokenizer."""

    bits_per_byte: float
    exact_replies: float  # The share that greedy decoding would give in full.


def examples_of(turns: Sequence[Turn]) -> list[Example]:
    sequences: list[tuple[list[int], list[int]]] = []
    for number, (prompt, reply) in enumerate(turns, 1):
        if not sequences or prompt[: len(sequences[-1][0])].tolist() != sequences[-1][0]:
            sequences.append(([], []))
        ids, replies = sequences[-1]
        replies += [0] * (len(prompt) - len(ids)) + [number] * len(reply)
        ids[:] = prompt + reply
    return [Example(torch.tensor(ids), torch.tensor(replies)) for ids, replies in sequences]


def fine_tune(
    model: PreTrainedModel,
    conversations: Sequence[list[Example]],
    schedule: Schedule,
    saved: Path,
    what: str,
) -> int:
    """Train every weight on the replies' cross-entropy, and give the number of steps."""
    torch.manual_seed(schedule.seed)
    order = torch.cat([torch.randperm(len(conversations)) for _ in range(schedule.epochs)])
    batches = torch.split(order, schedule.batch_size)

    def backward(step: int) -> tuple[float, str]:
        batch = [each for i in batches[step].tolist() for each in conversations[i]]
        tokens, total = sum(int(each.replies.count_nonzero()) for each in batch), 0.0
        for logits, targets, _ in _predictions(model, batch):
            loss = cross_entropy(logits, targets, reduction="sum") / tokens
            loss.backward()
            total += loss.item()
        return total, f"loss {total:.3f}"

    weights, rate = dict(model.named_parameters()), schedule.learning_rate
    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    groups = [
        {"params": [w for w in weights.values() if w not in tables], "lr": rate},
        {"params": [w for w in weights.values() if w in tables], "lr": _TABLE_RATE * rate},
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
    for weight in weights.values():  # So that an expert without tokens is as it is after a resume.
        weight.grad = torch.zeros_like(weight)
    model.train()
    Steps(weights, [optimiser], len(batches), schedule.seed, saved, _SAVE_MINUTES).run(
        backward, what
    )
    model.zero_grad()
    return len(batches)


@torch.no_grad()
def evaluate(model: PreTrainedModel, conversations: Sequence[list[Example]], size: int) -> Quality:
    """Score the replies, whose text has `size` bytes."""
    model.eval()
    nats, replies, wrong = 0.0, 0, 0
    progress = Progress("scoring", len(conversations))
    for examples in conversations:
        for logits, targets, numbers in _predictions(model, examples):
            nats += cross_entropy(logits, targets, reduction="sum").item()
            replies += len(numbers.unique())
            wrong += len(numbers[logits.argmax(1) != targets].unique())
        progress.advance()
    return Quality(nats / math.log(2) / size, 1 - wrong / replies)


def _predictions(
    model: PreTrainedModel, examples: Sequence[Example]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the logits for replies' tokens, the tokens, and their replies' numbers, by passes."""
    waiting = sorted(examples, key=lambda each: -len(each.ids))
    while waiting:
        count = max(_PASS_TOKENS // len(waiting[0].ids), 1)
        taken, waiting = waiting[:count], waiting[count:]
        # The padding comes last, where a causal model cannot see it.
        ids, replies = (
            pad_sequence(list(each), batch_first=True) for each in zip(*taken, strict=True)
        )
        columns = replies[:, 1:].any(0).nonzero()[:, 0]
        logits = model(ids[:, :-1], logits_to_keep=columns, use_cache=False).logits
        numbers = replies[:, columns + 1]
        yield logits[numbers > 0], ids[:, columns + 1][numbers > 0], numbers[numbers > 0]
