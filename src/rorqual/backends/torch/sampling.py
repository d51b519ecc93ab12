"""From a step's logits to its tokens, which stay on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rorqual.backends.step import LogitsRequest
from rorqual.backends.torch.buffers import download, upload
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.operands import SamplingTensors
from rorqual.core.events import Token
from rorqual.core.request import MAX_TOP_LOGPROBS, Sampling

_COLDEST = 1e-6  # Lower temperatures are greedy.
_WORDS = 2**64


def choose(
    device: Device,
    logits: Tensor,
    requests: Sequence[LogitsRequest],
    positions: Sequence[int],
    masks: Sequence[bytes] = (),
) -> Tensor:
    """Sample the token at each position."""
    size, samplings = logits.shape[1], [request.sampling for request in requests]
    keys = _noise_keys(samplings, positions)
    arrays: dict[str, NDArray[Any]] = {
        "temperatures": _floats(
            [s.temperature if s.temperature >= _COLDEST else 0 for s in samplings]
        ),
        "top_k": _integers([each.top_k if each.top_k < size else 0 for each in samplings]),
        "top_p": _floats([each.top_p for each in samplings]),
        "min_p": _floats([each.min_p for each in samplings]),
        "keys": keys.view(np.int32).reshape(-1, 2),
    }
    if max(scored := [-1 if r.token is None else r.token for r in requests]) >= 0:
        arrays["scored"] = _integers(scored)
        arrays["temperatures"][arrays["scored"] >= 0] = 0
    if any(masks):
        everything = b"\xff" * -(-size // 8)
        arrays["masks"] = np.stack([np.frombuffer(m or everything, np.uint8) for m in masks])
    biased = [(row, each.logit_bias) for row, each in enumerate(samplings) if each.logit_bias]
    if biases := [(row, *item) for row, bias in biased for item in bias.items()]:
        rows, ids, amounts = zip(*biases, strict=True)
        arrays |= {"biased": _integers([rows, ids]), "biases": _floats(amounts)}

    sent = upload(device, arrays)
    if biases:
        place = tuple(sent["biased"])
        logits = logits.index_put(place, logits[place] + sent["biases"])
    params = SamplingTensors(*(sent[name] for name in SamplingTensors._fields))
    tokens = device.kernels.sample_tokens(logits, params, sent.get("masks"))
    return torch.where(sent["scored"] >= 0, sent["scored"], tokens) if "scored" in sent else tokens


class SampledTokens:
    """Tokens, with any logits and log-probabilities asked for, on their way to the host."""

    def __init__(
        self, device: Device, logits: Tensor, tokens: Tensor, requests: Sequence[LogitsRequest]
    ):
        found = {"tokens": tokens}
        self._asked = [(request.logprobs, request.keep_logits) for request in requests]
        kinds = set(self._asked)
        if any(count is not None for count, _ in kinds):
            logprobs = device.kernels.log_softmax(logits)
            found["logprobs"] = logprobs.gather(1, tokens[:, None].long())
            if any(count for count, _ in kinds):
                found["top"] = top = device.kernels.highest(logits, MAX_TOP_LOGPROBS)
                places = top.clamp(min=0).long()
                found["top logits"] = logits.gather(1, places)
                found["top logprobs"] = logprobs.gather(1, places)
        if any(keeps_logits for _, keeps_logits in kinds):
            found["logits"] = logits
        self._found = {name: download(device, each) for name, each in found.items()}

    def tokens(self) -> list[Token]:
        """Give the tokens, once the step's last event has been reached."""
        if len(self._found) == 1:
            return list(map(Token, self._found["tokens"].tolist()))
        found, tokens = {name: each.numpy() for name, each in self._found.items()}, []
        for row, (count, keeps_logits) in enumerate(self._asked):
            top: tuple[tuple[int, float], ...] = ()
            if count:  # The ids rise, so the lowest comes first among equals.
                ids, logprobs = found["top"][row], found["top logprobs"][row]
                order = np.argsort(-found["top logits"][row], kind="stable")
                top = tuple((int(ids[i]), float(logprobs[i])) for i in order if ids[i] >= 0)
            tokens.append(
                Token(
                    int(found["tokens"][row]),
                    None if count is None else float(found["logprobs"][row, 0]),
                    top[:count],
                    found["logits"][row].tobytes() if keeps_logits else None,
                )
            )
        return tokens


def _noise_keys(samplings: Sequence[Sampling], positions: Sequence[int]) -> NDArray[np.uint64]:
    seeds = np.array([each.seed % _WORDS for each in samplings], np.uint64)
    places = [each.choice << 32 | at for each, at in zip(samplings, positions, strict=True)]
    return _mix(_mix(seeds + 0x9E3779B97F4A7C15) ^ np.array(places, np.uint64))


def _mix(x: NDArray[Any]) -> NDArray[np.uint64]:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def _floats(values: Any) -> NDArray[np.float32]:
    return np.array(values, np.float32)


def _integers(values: Any) -> NDArray[np.int32]:
    return np.array(values, np.int32)
