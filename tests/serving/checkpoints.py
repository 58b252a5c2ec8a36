"""Tiny checkpoints with random weights, in the folders that the libraries load."""

import string

import torch

TEXTS = ["a b", "one two three four five", "what is it", "no"]
#: Single, unpadded, empty, long and many.
BATCHES = [TEXTS[:1], [TEXTS[2]] * 3, [""], [TEXTS[1] * 2, "x"], TEXTS * 3]


def tokenizer():
    from transformers import BertTokenizer

    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    return BertTokenizer(vocab={word: i for i, word in enumerate(words)}, model_max_length=128)


def bert(folder, kind="BertModel", **settings):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=64, num_hidden_layers=1, initializer_range=0.3, **sizes, **settings
    )
    getattr(transformers, kind)(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def embedder(folder):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(bert(folder / "bert")).save(str(folder / "embedder"))
    return str(folder / "embedder")
