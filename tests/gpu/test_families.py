"""Every family and option on the GPU, against transformers and against itself served otherwise."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from rorqual.core.request import Sampling
from tests.checkpoints import write_tiny
from tests.driving import (
    Adversary,
    Driver,
    alone,
    drafting,
    random_tokens,
    request_for,
    verify_up_to,
)
from tests.gpu.opening import on_gpu
from tests.models.test_families import CASES, read_config, reference
from tests.models.v41.comparing import errors, logits_of

SAMPLING = Sampling(seed=3, top_k=40, repetition_penalty=1.2)


@torch.inference_mode()
def logits_in_bf16(folder, prompt):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "floats" if "quantization_config" in read_config(folder) else folder,
        dtype=torch.bfloat16,
        experts_implementation="eager",
    )
    return model(torch.tensor([prompt])).logits[0, :-1].float().numpy()


@pytest.mark.parametrize("case", CASES)
def test_it_is_as_exact_as_transformers_in_bf16_and_keeps_its_bits(case, tmp_path):
    folder = write_tiny(tmp_path, case.split()[0], **CASES[case])
    prompt, exact = reference(folder)
    with on_gpu(folder) as backend:
        scores = alone(backend, request_for(prompt, 0, score_prompt=True)).scores
        theirs = np.median(errors(logits_in_bf16(folder, prompt), exact))
        assert np.median(errors(logits_of(scores), exact)) < theirs

        cold = alone(backend, request := request_for(prompt, 24, SAMPLING))
        others = [request_for(random_tokens(2 + 40 * i, i), 9, Sampling(seed=9)) for i in range(4)]
        driver = Driver(backend, step_tokens=45)
        assert driver.run(*others, request)[-1].tokens == cold.tokens
        [hit] = driver.run(request)
        assert hit.cached
        assert hit.tokens == cold.tokens
        resumed = alone(backend, replace(request, output=cold.ids[:20]))
        assert resumed.tokens == cold.tokens[20:]
        driver = Driver(Adversary(backend, cold), speculation=drafting(verify_up_to(5)))
        assert driver.run(request)[0].tokens == cold.tokens
        assert driver.drafts("drafter").accepted
