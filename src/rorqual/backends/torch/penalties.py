"""Penalties for tokens that a sequence has used. The device keeps count from step to step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rorqual.backends.step import LogitsRequest
from rorqual.backends.torch.buffers import upload
from rorqual.backends.torch.device import Device

_IN_PROMPT = 1 << 24  # A token's uses are this, if the prompt has it, plus its count in the output.
_KEPT_STEPS = 16  # A sequence may sit steps out, as when its grammar mask is late.


@dataclass(slots=True)
class _Counted:
    history: Sequence[int]  # While it is held, no other has its identity.
    row: int  # Of the table.
    length: int = 0
    absent: int = 0  # Steps in a row.


class Penalties:
    """A table of uses, with a row for each history that a recent step read."""

    def __init__(self, device: Device, rows: int, vocab_size: int) -> None:
        self._device = device
        self._uses = device.zeros(rows + 1, vocab_size * 4).view(torch.int32)  # The last stays 0.
        self._counted: dict[int, _Counted] = {}  # By the identity of the history.

    def count(self, requests: Sequence[LogitsRequest]) -> None:
        """Add the tokens that are new in the histories of a step's requests."""
        wanted = {id(r.history): r for r in requests if r.history and r.sampling.penalises}
        last, self._counted = self._counted, {}  # If this fails, all are counted again.
        for key, each in last.items():
            each.absent = 0 if key in wanted else each.absent + 1
        new, rows = wanted.keys() - last.keys(), len(self._uses) - 1
        latest = sorted(last, key=lambda key: last[key].absent)[: rows - len(new)]
        kept = {key: last[key] for key in latest if last[key].absent <= _KEPT_STEPS}
        if not wanted:
            self._counted = kept
            return
        cleared = list({*range(rows)} - {each.row for each in kept.values()})[: len(new)]
        kept |= {k: _Counted(wanted[k].history, row) for k, row in zip(new, cleared, strict=True)}
        prompts, outputs, size = [np.zeros(0, np.int32)], list[int](), self._uses.shape[1]
        for key, request in wanted.items():
            each, history, prompt = kept[key], request.history, request.prompt_length
            first = each.row * size
            if each.length < prompt:
                prompts.append(np.array(history[each.length : prompt], np.int32) + first)
            outputs += [first + token for token in history[max(each.length, prompt) :]]
            each.length = len(history)
        lists: dict[str, Any] = {
            "rows": cleared,
            "prompts": np.concatenate(prompts),
            "outputs": outputs,
        }
        sent = upload(
            self._device, {n: np.asarray(a, np.int32) for n, a in lists.items() if len(a)}
        )
        if "rows" in sent:
            self._uses.index_fill_(0, sent["rows"].long(), 0)
        if "prompts" in sent:
            self._uses.view(-1).index_fill_(0, sent["prompts"].long(), _IN_PROMPT)
        if "outputs" in sent:
            self._uses.view(-1).index_add_(0, sent["outputs"], torch.ones_like(sent["outputs"]))
        self._counted = kept

    def apply(
        self,
        logits: Tensor,
        requests: Sequence[LogitsRequest],
        tokens: Sequence[int],
        resolve: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Penalise logits. The step's `tokens` follow the histories, and may be placeholders."""
        samplings = [request.sampling for request in requests]
        if not any(each.penalises for each in samplings):
            return logits
        counted = [self._counted.get(id(request.history)) for request in requests]
        recent = [
            (index, token, 1 if len(r.history) + at >= r.prompt_length else _IN_PROMPT)
            for index, r in enumerate(requests)
            for at, token in enumerate(tokens[r.row - r.drafts : r.row + 1])
        ]
        rates = [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in samplings]
        arrays = {
            "rows": np.array([c.row if c else len(self._uses) - 1 for c in counted], np.int32),
            "recent": np.array(recent, np.int32).T,
            "rates": np.array(rates, np.float32),
        }
        sent = upload(self._device, arrays)
        uses, (rows, ids, amounts) = self._uses.index_select(0, sent["rows"]), sent["recent"]
        uses.view(-1).index_add_(0, rows * uses.shape[1] + resolve(ids), amounts)
        uses = uses[:, : logits.shape[1]]  # A pooling model has other outputs in their place.
        repetition, presence, frequency = sent["rates"].chunk(3, 1)
        damped, count = (
            torch.where(logits > 0, logits / repetition, logits * repetition),
            uses % _IN_PROMPT,
        )
        damped = torch.where(count > 0, damped - (presence + frequency * count), damped)
        return torch.where(uses > 0, damped, logits)
