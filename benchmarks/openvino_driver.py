"""Runs in OpenVINO's own environment. Usage: python openvino_driver.py GGUF THREADS BACKEND

Each line of input holds a workload's three numbers, and is answered with tokens a second, or with
0 if this attention back end takes no batch.
"""

import sys
import time

import numpy as np
import openvino
import openvino_genai

gguf, threads, backend = sys.argv[1:]
pipeline = openvino_genai.LLMPipeline(
    gguf, "CPU", INFERENCE_NUM_THREADS=int(threads), ATTENTION_BACKEND=backend
)
random = np.random.default_rng()


def speed(prompt: int, generated: int, streams: int) -> float:
    if streams > 1 and backend == "PA":
        return 0
    tokens = openvino.Tensor(random.integers(100, 30_000, (streams, prompt)))
    started = time.perf_counter()
    result = pipeline.generate(tokens, max_new_tokens=generated + 1, ignore_eos=True)
    seconds = time.perf_counter() - started
    assert [len(each) for each in result.tokens] == [generated + 1] * streams
    if generated:
        return streams * generated / (seconds - result.perf_metrics.get_ttft().mean / 1000)
    return prompt / seconds


for line in sys.stdin:
    print("speed", speed(*map(int, line.split())), flush=True)
