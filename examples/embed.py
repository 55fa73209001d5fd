"""Sentence embeddings. Run: abreast serve examples/embed.py"""

import torch
from transformers import AutoModel, AutoTokenizer

from abreast_server import Service

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

service = Service()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
bert = AutoModel.from_pretrained(MODEL).eval()


def tokenize(text):
    return torch.tensor(tokenizer(text, truncation=True, max_length=256)["input_ids"])


@service.function(example="hello world", preprocess=tokenize)
def embed(ids):
    """A text's mean-pooled embedding."""
    return bert(ids[None]).last_hidden_state[0].mean(0)
