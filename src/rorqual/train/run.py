"""A whole run: replies, hidden states, training, calibration, and the files."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch

from rorqual.backends.cpu import CpuBackend
from rorqual.backends.ops import Matrix, Model, SelfDrafting
from rorqual.backends.recurrent import Recurrent
from rorqual.backends.tracer import embedding_of, states_of, trace
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.loading import open_processor
from rorqual.models import load_generator
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import as_floats
from rorqual.train.calibration import calibrate, calibration_errors
from rorqual.train.examples import make_examples
from rorqual.train.fitting import Fitting
from rorqual.train.layout import round_as_stored, write_drafter
from rorqual.train.network import Drafter, DrafterConfig
from rorqual.train.prompts import PromptFile
from rorqual.train.recipe import Recipe
from rorqual.train.replies import Reply, generate_replies
from rorqual.train.rounds import markov_baseline, walk
from rorqual.train.work import WORK, WorkFolder, digest, locked, refuse_to_overwrite
from rorqual.util import host

LEAST_REPLIES = 10

_MOST_HELD_OUT = 50  # For calibration, and as many for the report.
_HEAD_DIM = 64
_FREQUENT = 0.01  # The share of replies that hold a frequent token.


@dataclass(frozen=True, slots=True)
class Target:
    """What a drafter takes from its target: the vocabulary's two tables, and the layers' count."""

    network: Model
    layers: int
    embedding: Matrix
    head: Matrix
    logit_scale: float

    @classmethod
    def of(cls, network: Model) -> "Target":
        """Find the tables in the model's graph, or refuse a model that cannot be a target."""
        if isinstance(network, SelfDrafting):
            raise StartupError("this family of models takes only the drafter in its own checkpoint")
        graph, outputs = trace(network.forward)
        # Hidden states come from an encoder runner, in which no state outlives its layer.
        if any(isinstance(state, Recurrent) for state in states_of(graph)):
            raise StartupError("a drafter cannot be trained for a model with recurrent layers")
        if any(node.name == "attend_cached" for node in graph):
            raise StartupError("a drafter cannot be trained for a model whose layers share KV")
        last = next(node for node in graph if outputs.logits in node.results)
        if last.name != "linear" or last.arguments[1].biases:
            raise StartupError("a drafter needs a model whose logits are a plain linear map")
        _, head, scale, _ = last.arguments
        return cls(network, len(outputs.layers), embedding_of(graph), head, scale)

    def tables(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Read the embedding, and the head with the scale of the logits in it."""
        embedding = _read(self.embedding)
        head = embedding if self.head is self.embedding else _read(self.head)
        return embedding, head if self.logit_scale == 1 else head * self.logit_scale


def _read(table: Matrix) -> torch.Tensor:
    (part,) = table.parts
    return torch.from_numpy(as_floats(part.read(), part))


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingReport:
    """The figures of a run, on greedy replies that served neither training nor calibration."""

    model: str
    drafter: str
    training_replies: int
    training_tokens: int
    calibration_replies: int
    test_replies: int
    rounds: int
    tokens_per_round: float
    markov_tokens_per_round: float
    survival: list[float]  # The share of rounds that accept each draft position.
    calibration_error: float  # The mean of the next.
    calibration_errors: list[float]
    cpu_seconds: float  # Of this process, without runs that it resumed.


def train_drafter(
    model: str,
    prompt_file: Path,
    out: Path,
    recipe: Recipe,
    options: EngineOptions,
    chat_template: Path | None = None,
    keep_work: bool = False,
) -> TrainingReport:
    started = time.process_time()
    refuse_to_overwrite(out)
    given, checkpoint = PromptFile.read(prompt_file), Checkpoint.open(model)
    target, processor = Target.of(load_generator(checkpoint)), open_processor(model, chat_template)
    numerics_id, context = _as_served(target, options)
    prompts = given.tokenize(processor, context)
    _require_enough(len(prompts), f"{prompt_file} has too few distinct prompts")
    torch.set_num_threads(options.threads or host.usable_cores())
    work = WorkFolder(out / WORK, numerics_id)
    with locked(work.folder):
        stops = processor.defaults.stop_tokens
        replies = generate_replies(target.network, options, prompts, recipe.max_tokens, stops, work)
        # Shuffled, since files are often sorted by kind.
        replies = sorted((reply for reply in replies if reply.anchors), key=digest)
        _require_enough(len(replies), "too few replies have two tokens or more")
        shape = _choose_shape(target, recipe, replies)
        examples = make_examples(target.network, options, replies, shape.target_layer_ids, work)
        held = min(len(examples) // LEAST_REPLIES, _MOST_HELD_OUT)
        test, calibration, training = (
            examples[:held],
            examples[held : 2 * held],
            examples[2 * held :],
        )

        torch.manual_seed(recipe.seed)
        drafter = Drafter(shape, *target.tables())
        Fitting(drafter, training, recipe).run(work.path("steps", recipe, shape, replies))
        drafter.frequent = _frequent([each.reply for each in training], shape.vocab_size)
        round_as_stored(drafter)
        calibrate(drafter, walk(drafter, calibration, "calibration"))
        round_as_stored(drafter)
        rounds = walk(drafter, test, "test")
        write_drafter(drafter, out, model)
        if not keep_work:
            work.remove()

    errors = calibration_errors(drafter, rounds)
    trained_on, tested_on = ([each.reply for each in part] for part in (training, test))
    return TrainingReport(
        model=model,
        drafter=str(out),
        training_replies=len(training),
        training_tokens=sum(len(reply.anchors) for reply in trained_on),
        calibration_replies=len(calibration),
        test_replies=len(test),
        rounds=len(rounds.accepted),
        tokens_per_round=rounds.tokens_per_round,
        markov_tokens_per_round=markov_baseline(trained_on, tested_on, recipe.block_size),
        survival=rounds.survived.mean(0).tolist(),
        calibration_error=sum(errors) / len(errors),
        calibration_errors=errors,
        cpu_seconds=time.process_time() - started,
    )


def _as_served(target: Target, options: EngineOptions) -> tuple[str, int]:
    """Give the numerics id, which covers every weight and its format, and the longest context."""
    with closing(CpuBackend(target.network, options)) as backend:
        fits = min(target.network.max_context, backend.limits.context)
        return backend.numerics_id, options.max_context or fits


def _require_enough(count: int, complaint: str) -> None:
    if count < LEAST_REPLIES:
        raise StartupError(f"{complaint}: {count}, where at least {LEAST_REPLIES} are needed")


def _frequent(replies: Sequence[Reply], vocab_size: int) -> torch.Tensor:
    used = torch.tensor([token for each in replies for token in set(each.tokens[each.start :])])
    holders = used.bincount(minlength=vocab_size)
    return holders >= min(_FREQUENT * len(replies), int(holders.max()))


def _choose_shape(target: Target, recipe: Recipe, replies: Sequence[Reply]) -> DrafterConfig:
    vocab_size, hidden = target.network.vocab_size, target.head.inputs
    heads, used = max(1, hidden // _HEAD_DIM), {each for reply in replies for each in reply.tokens}
    # DeepSpec cannot read the last layer's output, so the deepest is the one before.
    deepest = max(0, target.layers - 2)
    return DrafterConfig(
        vocab_size=vocab_size,
        hidden_size=hidden,
        intermediate_size=hidden,
        num_hidden_layers=recipe.layers,
        num_attention_heads=heads,
        num_key_value_heads=next(n for n in range(-(-heads // 4), heads + 1) if heads % n == 0),
        head_dim=_HEAD_DIM,
        block_size=recipe.block_size,
        markov_rank=recipe.markov_rank,
        mask_token_id=max(set(range(vocab_size)) - used, default=0),
        target_layer_ids=tuple(sorted({min(1, deepest), deepest * 2 // 3, deepest})),
        num_target_layers=target.layers,
        max_position_embeddings=target.network.max_context,
    )
