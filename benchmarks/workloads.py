"""The models and inputs that several benchmarks share."""

import random

import torch
from torch import nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# Each is one token in the vocabularies of the benchmarked models.
WORDS = "the river city light music table green winter paper stone house water night early small".split()  # noqa: SIM905


def mlp():
    torch.manual_seed(0)
    layers = [nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers, nn.Softmax(-1)).eval()


def minilm():
    """The tokenizer and the mean-pooled encoder, each for one text."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    bert = AutoModel.from_pretrained(MINILM).eval()

    def tokenize(text):
        return torch.tensor(tokenizer(text, truncation=True, max_length=256)["input_ids"])

    def embed(ids):
        return bert(ids[None]).last_hidden_state[0].mean(0)

    return tokenize, embed


def embed_lengths(count, seed):
    """Token counts: log-normal with median 30 and sigma 0.8, clipped to 4..256."""
    rng = random.Random(seed)
    return [min(max(round(30 * rng.lognormvariate(0, 0.8)), 4), 256) for _ in range(count)]


def embed_texts(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=length - 2)) for length in embed_lengths(count, seed)]
