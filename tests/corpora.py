"""A grader's conversations, and a tokenizer with merges for tiny models."""

import json
import random

import tokenizers

from tests.checkpoints import CHAT_TEMPLATE

SYSTEM = "You grade essays for a school.\nAnswer in JSON, and never say anything else to anyone."
WORDS = "river stone music garden winter letter market bridge forest candle".split()  # noqa: SIM905
UNUSED = "quantum zebras juggle oxygen puzzles, quickly vexing jackdaws"
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def graded(number, turns=1):
    """A conversation whose replies are a fixed frame around two decisions."""
    chance, messages = random.Random(number), [{"role": "system", "content": SYSTEM}]
    for _ in range(turns):
        words = chance.sample(WORDS, 3)
        verdict = {"topic": words[0], "passed": chance.choice(["yes", "no"]), "note": "Well done."}
        messages += [
            {"role": "user", "content": f"Essay {number}: {' '.join(words)}"},
            {"role": "assistant", "content": json.dumps(verdict)},
        ]
    return {"messages": messages}


# What clients send for the turn that follows some messages.
CLIENTS = {
    "plain": lambda system, said: [system, *said],
    "clock": lambda system, said: [system | {"content": f"It is 10:0{len(said)}."}, *said],
    "slow clock": lambda system, said: [system | {"content": f"It is {len(said) // 4}."}, *said],
    "window": lambda system, said: [system, *said[-3:]],
    "ragged window": lambda system, said: [system, *said[-2:]],
    "window alone": lambda system, said: said[-2:],
    "retrieval": lambda system, said: [
        *(system, *said[:-1]),
        said[-1] | {"content": f"Found a page. {said[-1]['content']}"},
    ],
}


def code_of(number):
    return random.Random(number).randbytes(8).hex()


def log_of(client):
    """Ten conversations of five turns, each with a code of its own, as a proxy logs them."""
    log = []
    for number in range(10):
        said = []
        for turn in range(5):
            said.append({"role": "user", "content": f"Question {turn} of {number}."})
            body = {"messages": CLIENTS[client]({"role": "system", "content": SYSTEM}, said)}
            log.append({"body": body, "response": f"Your code is {code_of(number)}, {turn}."})
            said.append({"role": "assistant", "content": log[-1]["response"]})
    return random.Random(0).sample(log, len(log))


def write_corpus(path, entries):
    path.write_text("".join(json.dumps(each) + "\n" for each in entries))
    return path


def write_bpe(folder):
    """Write a tokenizer of under 512 tokens. Its control tokens come last, as Llama 3's do."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    texts = [each["content"] for number in range(20) for each in graded(number)["messages"]]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=509, initial_alphabet=bytewise.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*texts, UNUSED, UNUSED.upper(), UNUSED[::-1]], trainer)
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{CONTROLS[0]} $A", special_tokens=[(CONTROLS[0], 509)]
    )
    assert tokenizer.get_vocab_size() == 512
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": CONTROLS[0], "eos_token": CONTROLS[2], "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder
