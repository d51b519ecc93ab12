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
from rorqual.backends.torch.operands import IN_PROMPT, Uses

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
        kept, self._counted = self._counted, {}  # If this fails, all are counted again.
        for key, each in list(kept.items()):
            each.absent = 0 if key in wanted else each.absent + 1
            if each.absent > _KEPT_STEPS:
                del kept[key]
        cleared: list[int] = []
        if new := wanted.keys() - kept.keys():
            rows = len(self._uses) - 1
            kept = dict(sorted(kept.items(), key=lambda item: item[1].absent)[: rows - len(new)])
            cleared = list({*range(rows)} - {each.row for each in kept.values()})[: len(new)]
            kept |= {k: _Counted(wanted[k].history, r) for k, r in zip(new, cleared, strict=True)}
        if not wanted:
            self._counted = kept
            return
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
            self._uses.view(-1).index_fill_(0, sent["prompts"].long(), IN_PROMPT)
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
        # Of each row's own token and the drafts before it: the ids, and what they add to the uses.
        width = 1 + max(request.drafts for request in requests)
        rows, drafts, in_prompt = np.array(
            [(r.row, r.drafts, r.prompt_length - len(r.history)) for r in requests]
        ).T[..., None]
        at = np.arange(width)
        rates = [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in samplings]
        arrays = {
            "rows": np.array([c.row if c else len(self._uses) - 1 for c in counted], np.int32),
            "recent": np.array(tokens, np.int32)[np.minimum(rows - drafts + at, rows)],
            "amounts": (np.where(at < in_prompt, IN_PROMPT, 1) * (at <= drafts)).astype(np.int32),
            "rates": np.array(rates, np.float32),
        }
        sent = upload(self._device, arrays)
        uses = Uses(self._uses, sent["rows"], resolve(sent["recent"]), sent["amounts"])
        return self._device.kernels.penalise(logits, uses, sent["rates"])
