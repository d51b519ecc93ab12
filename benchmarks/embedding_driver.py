"""Times sentence-transformers or ONNX Runtime, in an environment that has them.

The arguments are a model's folder, the threads, a JSON file of passages, and perhaps an ONNX file
of that model. Each line of input is a file for the vectors, and is answered by the seconds taken.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

Embed = Callable[[list[str], int], np.ndarray]  # It takes a batch size.


def sentence_transformers(folder: str, threads: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(folder, device="cpu")
    return lambda texts, batch: model.encode(texts, batch_size=batch)


def onnx_runtime(folder: str, threads: int, file: str) -> Embed:
    """The model must pool by the mean. Batches are of like lengths, as in sentence-transformers."""
    import onnxruntime
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def embed(texts: list[str], batch: int) -> np.ndarray:
        encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(each) for each in encoded]), []
        for first in range(0, len(texts), batch):
            rows = [encoded[i] for i in order[first : first + batch]]
            mask = np.arange(len(rows[-1])) < np.array([[len(each)] for each in rows])
            ids, types = np.zeros((2, *mask.shape), np.int64)
            ids[mask] = np.concatenate(rows)
            inputs = {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": types}
            vectors += list((session.run(None, inputs)[0] * mask[..., None]).sum(1))
        return np.array(vectors)[np.argsort(order)]

    return embed


def main() -> None:
    folder, threads, passages, *onnx = sys.argv[1:]
    texts = json.loads(Path(passages).read_text())
    embed = (onnx_runtime if onnx else sentence_transformers)(folder, int(threads), *onnx)

    def timed(count: int, batch: int) -> tuple[float, np.ndarray]:
        began, vectors = time.perf_counter(), embed(texts[:count], batch)
        return time.perf_counter() - began, vectors

    timed(8, 8)
    best = min((1, 4, 8, 32), key=lambda batch: timed(32, batch)[0])
    print("batch", best, flush=True)
    for line in sys.stdin:
        seconds, vectors = timed(len(texts), best)
        np.save(line.strip(), vectors)
        print("seconds", seconds, flush=True)


if __name__ == "__main__":
    main()
