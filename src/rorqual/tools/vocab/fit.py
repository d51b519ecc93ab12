"""A whole run of `rorqual vocab fit`: the vocabulary, both fine-tunings, and the files."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import astuple, dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import torch
from blake3 import blake3
from transformers import PreTrainedModel

from rorqual.core.errors import StartupError
from rorqual.frontend.templates.template import find_templates
from rorqual.frontend.text_processor import TextProcessor
from rorqual.loading import open_processor
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.vocab import checkpoint as files
from rorqual.tools.vocab.bpe import Bpe
from rorqual.tools.vocab.budget import Budget
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.costs import Costs, Pricing
from rorqual.tools.vocab.design import processor_with
from rorqual.tools.vocab.report import VocabularyReport, design_vocabulary
from rorqual.tools.vocab.schedule import Schedule
from rorqual.tools.vocab.traffic import Turn, Usage, read_turns
from rorqual.tools.vocab.tuning import Example, Quality, evaluate, examples_of, fine_tune
from rorqual.train.work import WORK, WorkFolder, locked, refuse_to_overwrite, write_whole
from rorqual.util import host
from rorqual.util.files import read_text


@dataclass(frozen=True, slots=True, kw_only=True)
class FitReport:
    """The fitted model beside the original, fine-tuned alike, on the held-out conversations."""

    model: str
    out: str
    steps: int
    training_replies: int
    held_out_replies: int
    replies_left_out: int  # They end beyond `max_tokens`.
    fitted: Quality
    baseline: Quality | None
    seconds_fitted: float  # To serve them, at each model's own costs.
    seconds_baseline: float
    vocabulary: VocabularyReport


class Destination(NamedTuple):
    out: Path
    baseline: Path | None = None  # Where to keep the original, once it is fine-tuned.
    skip_baseline: bool = False

    def check(self) -> None:
        if self.baseline and (self.skip_baseline or self.baseline.resolve() == self.out.resolve()):
            raise StartupError("baseline needs a folder of its own, and no --skip-baseline")
        for folder, option in (self.out, "--out"), (self.baseline, "--baseline"):
            if folder and not self.claim_on(folder).exists():
                refuse_to_overwrite(folder, option, files.NAMES)

    def claim_on(self, folder: Path) -> Path:
        """Name the file which says that an unfinished run has begun to write to a folder."""
        return WorkFolder(self.out / WORK, "").path("claim", folder.resolve())


class Dataset(NamedTuple):
    """The same turns in the tokens of both models."""

    original: list[list[Example]]
    fitted: list[list[Example]]
    replies: int
    left_out: int
    size: int  # Bytes of the replies.

    @classmethod
    def of(cls, corpus: Corpus, old: TextProcessor, new: TextProcessor, limit: int) -> "Dataset":
        def fits(pair: Sequence[Turn]) -> bool:
            return all(len(prompt) + len(reply) <= limit for prompt, reply in pair)

        original, fitted, replies, left_out, size = [], [], 0, 0, 0
        both = read_turns(corpus, old, "examples"), read_turns(corpus, new, None)
        for ours, theirs in zip(*both, strict=True):
            count = len(list(takewhile(fits, zip(ours, theirs, strict=True))))
            replies, left_out = replies + count, left_out + len(ours) - count
            size += sum(len(old.tokenizer.pieces[id_]) for _, ids in ours[:count] for id_ in ids)
            if count:
                original.append(examples_of(ours[:count]))
                fitted.append(examples_of(theirs[:count]))
        if not replies:
            raise StartupError(f"{corpus.path} has too few replies that end within {limit} tokens")
        return cls(original, fitted, replies, left_out, size)


def fit_vocabulary(
    name: str,
    corpus: Corpus,
    to: Destination,
    budget: Budget,
    schedule: Schedule,
    pricing: Pricing,
    chat_template: Path | None = None,
) -> FitReport:
    to.check()
    if pricing.options.lora:
        raise StartupError("fit takes no adapter; merge it into the checkpoint first")
    checkpoint, old = Checkpoint.open(name), open_processor(name, chat_template)
    Bpe.of(old.tokenizer)  # It may refuse, before the weights are downloaded.
    templates = (
        {"default": read_text(chat_template)}
        if chat_template
        else find_templates(checkpoint.folder)
    )
    torch.set_num_threads(pricing.options.threads or host.usable_cores())
    model = files.read_model(checkpoint)
    work = WorkFolder(to.out / WORK, files.fingerprint(model))
    limit = min(schedule.max_tokens, getattr(model.config, "max_position_embeddings", 1 << 20))

    def train(model: PreTrainedModel, on: list[list[Example]], what: str) -> int:
        saved = work.path(what, files.fingerprint(model), schedule, _digest(on))
        steps = fine_tune(model, on, schedule, saved, what)
        for weight in model.parameters():  # What is scored is what will be written.
            weight.data = weight.data.to(files.stored_type(checkpoint)).float()
        return steps

    def write(model: PreTrainedModel, processor: TextProcessor, out: Path) -> None:
        texts = files.tokenizer_files(checkpoint, processor.tokenizer, templates)
        write_whole(to.claim_on(out), b"")
        files.write_model(model.to(files.stored_type(checkpoint)), texts, out)

    with locked(work.folder), locked(to.baseline) if to.baseline else nullcontext():
        parts = corpus.split()
        vocabulary, report = design_vocabulary(
            *parts, old, budget, lambda: _costs_once(name, pricing, work)
        )
        new = processor_with(vocabulary, old)
        training, held_out = (Dataset.of(each, old, new, limit) for each in parts)
        files.change_vocabulary(model, vocabulary)
        steps = train(model, training.fitted, "fitted")
        quality, baseline = evaluate(model, held_out.fitted, held_out.size), None
        if not to.skip_baseline:
            train(original := files.read_model(checkpoint), training.original, "baseline")
            baseline = evaluate(original, held_out.original, held_out.size)
            if to.baseline:
                write(original, old, to.baseline)
        write(model, new, to.out)
        # The original is timed again, since the machine's speed may have changed since the start.
        theirs, ours = pricing.of(name), pricing.of(str(to.out))
        work.remove()

    after = Usage(
        report.reply_tokens_after, report.computed_tokens_after, report.cached_tokens_after
    )
    before = Usage(
        report.reply_tokens_before, report.computed_tokens_before, report.cached_tokens_before
    )
    return FitReport(
        model=name,
        out=str(to.out),
        steps=steps,
        training_replies=training.replies,
        held_out_replies=held_out.replies,
        replies_left_out=training.left_out + held_out.left_out,
        fitted=quality,
        baseline=baseline,
        seconds_fitted=ours.of(after),
        seconds_baseline=theirs.of(before),
        vocabulary=report,
    )


def _costs_once(name: str, pricing: Pricing, work: WorkFolder) -> Costs:
    """Measure costs in the first run only, or a resumed one would design another vocabulary."""
    if not (path := work.path("costs", pricing.given)).exists():
        write_whole(path, json.dumps(astuple(pricing.of(name))).encode())
    return Costs(*json.loads(path.read_bytes()))


def _digest(conversations: Sequence[list[Example]]) -> str:
    digest = blake3()
    for examples in conversations:
        digest.update(repr([[part.tolist() for part in each] for each in examples]).encode())
    return digest.hexdigest(16)
