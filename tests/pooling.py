"""Tiny random models that embed or rerank, in the layouts that sentence-transformers saves."""

import json
import math
import string

from tests.checkpoints import FAMILIES, write_tokenizer

CONTEXT = 96
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 150,
}
SPECIAL = {
    "bert": ["[PAD]", "[UNK]", "[CLS]", "[SEP]"],
    "xlm-roberta": ["<s>", "<pad>", "</s>", "<unk>"],
}
TEXTS = [
    "A rorqual lunges at a swarm of krill.",
    "Hi",
    "",
    " Spaces around it, and a [SEP] or <pad> within. ",
    "Grooves run from the chin to the navel, and let the throat swell like a balloon.",
]


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, *modules, **model):
    """Each module is its name, and its config if it has one."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(modules, 1):
        entries.append({"path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"})
        if config is not None:
            write_json(folder / f"{index}_{name}/config.json", config)
    named = [each | {"idx": i, "name": str(i)} for i, each in enumerate(entries)]
    write_json(folder / "modules.json", named)
    write_json(folder / "config_sentence_transformers.json", model)
    return folder


def write_encoder(folder, kind="bert", auto="AutoModel", **settings):
    import tokenizers
    import transformers
    from tokenizers import processors

    is_bert, special = kind == "bert", SPECIAL[kind]
    shape = {"max_position_embeddings": CONTEXT + 2 * (not is_bert), "type_vocab_size": 1 + is_bert}
    _write_weights(folder, kind, auto, ENCODER | shape | settings)
    letters = string.ascii_letters + ".,"
    pieces = [*special, *letters, *(f"##{each}" for each in letters)]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    unknown = special[1 if is_bert else 3]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token=unknown))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = (
        processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        if is_bert
        else processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    )
    names = ["input_ids", *["token_type_ids"] * is_bert, "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=special[not is_bert], model_input_names=names
    ).save_pretrained(folder)
    return folder


def write_embedder(folder, kind="bert", mode="mean", **model):
    pooling = {"embedding_dimension": ENCODER["hidden_size"], "pooling_mode": mode}
    modules = ("Pooling", pooling), ("Normalize", None)
    return write_modules(write_encoder(folder, kind), *modules, **model)


def write_cross_encoder(folder, kind="bert", num_labels=1):
    return write_encoder(folder, kind, "AutoModelForSequenceClassification", num_labels=num_labels)


def write_decoder(folder, auto, **settings):
    """A Qwen3, whose tokenizer ends each text with a special token, as Qwen3-Embedding's does."""
    import tokenizers

    settings = FAMILIES["qwen3"] | {"tie_word_embeddings": False} | settings
    _write_weights(folder, "qwen3", auto, settings)
    write_tokenizer(folder, settings["vocab_size"])
    tokenizer = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    ending = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", 0)]
    )
    tokenizer.post_processor = tokenizers.processors.Sequence(
        [tokenizers.processors.ByteLevel(), ending]
    )
    tokenizer.save(path)
    return folder


def _write_weights(folder, kind, auto, settings):
    import torch
    import transformers

    model = getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    )
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_gain = name.lower().endswith("norm.weight")
        weight.data = (
            noise / math.sqrt(weight.shape[-1]) if weight.ndim > 1 else is_gain + noise / 4
        )
    model.save_pretrained(folder)


def reference(folder, auto, *inputs, **options):
    """Run transformers on each input alone. An input is a text, a pair, or token ids."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32)
    for each in inputs:
        if isinstance(each, list):
            given = {"input_ids": torch.tensor([each])}
        else:
            given = tokenizer([each], return_tensors="pt", **options)
        with torch.no_grad():
            yield model(**given)[0][0].numpy()
