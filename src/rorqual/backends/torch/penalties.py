"""Penalties for tokens that a sequence has used. The device keeps count from step to step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rorqual.backends.step import History, LogitsRequest
from rorqual.backends.torch.buffers import upload, upload_ids
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.operands import IN_PROMPT, Uses

_rates = attrgetter("repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(slots=True)
class _Counted:
    row: int  # Of the table.
    length: int = 0


class Penalties:
    """A table of uses. A `History` has a row until it is gone, or until a step needs that row.

    Any other list is counted anew in its step.
    """

    def __init__(self, device: Device, rows: int, vocab_size: int) -> None:
        self._device, self._spare = device, rows  # That row stays 0.
        self._uses = device.zeros(rows + 1, vocab_size * 4).view(torch.int32)
        self._kept = WeakKeyDictionary[History, _Counted]()
        self._in_step: dict[int, _Counted] = {}  # By the identity of the history.

    def count(self, requests: Sequence[LogitsRequest]) -> None:
        """Add the tokens that are new in the histories of a step's requests."""
        self._in_step, wanted, new = {}, {}, []
        for request in requests:
            if (history := request.history) and id(history) not in wanted:
                wanted[id(history)] = request
                if isinstance(history, History) and (kept := self._kept.get(history)):
                    self._in_step[id(history)] = kept
                else:
                    new.append(history)
        try:
            if new:
                self._give_rows(new)
            self._add(wanted)
        except BaseException:
            self._kept.clear()  # So all are counted again.
            raise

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
        counted = [self._in_step.get(id(request.history)) for request in requests]
        # Of each row's own token and the drafts before it: the ids, and what they add to the uses.
        backs = range(1 + max([request.drafts for request in requests]))
        recent = [[tokens[request.row - back] for request in requests] for back in backs]
        amounts = [[_amount(request, back) for request in requests] for back in backs]
        arrays = {
            "rows": np.array([each.row if each else self._spare for each in counted], np.int32),
            "recent": np.array(recent, np.int32).T,
            "amounts": np.array(amounts, np.int32).T,
            "rates": np.fromiter(chain(*map(_rates, samplings)), np.float32).reshape(-1, 3),
        }
        sent = upload(self._device, arrays)
        uses = Uses(self._uses, sent["rows"], resolve(sent["recent"]), sent["amounts"])
        return self._device.kernels.penalise(logits, uses, sent["rates"])

    def _give_rows(self, histories: list[Sequence[int]]) -> None:
        """Clear a row for each: a free one, or else that of a history which sits this step out."""
        owners = {each.row: history for history, each in self._kept.items()}
        unused = {*range(self._spare)} - {each.row for each in self._in_step.values()}
        rows = sorted(unused, key=owners.__contains__)[: len(histories)]
        for history, row in zip(histories, rows, strict=True):
            if row in owners:
                del self._kept[owners[row]]
            self._in_step[id(history)] = counted = _Counted(row)
            if isinstance(history, History):
                self._kept[history] = counted
        self._uses.index_fill_(0, upload_ids(self._device, rows).long(), 0)

    def _add(self, requests: dict[int, LogitsRequest]) -> None:
        prompts, outputs, size = [], [], self._uses.shape[1]
        for key, request in requests.items():
            each, history = self._in_step[key], request.history
            first, counted, each.length = each.row * size, each.length, len(history)
            if counted < request.prompt_length:
                prompts.append(np.array(history[counted : request.prompt_length], np.int32) + first)
                counted = request.prompt_length
            for token in history[counted:]:
                outputs.append(first + token)
        if prompts:
            places = upload_ids(self._device, np.concatenate(prompts))
            self._uses.view(-1).index_fill_(0, places.long(), IN_PROMPT)
        if outputs:
            places = upload_ids(self._device, outputs)
            self._uses.view(-1).index_add_(0, places, torch.ones_like(places))


def _amount(request: LogitsRequest, back: int) -> int:
    """Give what the token so many rows before a request's own adds to its uses."""
    if back > request.drafts:
        return 0
    return IN_PROMPT if len(request.history) + request.drafts - back < request.prompt_length else 1
