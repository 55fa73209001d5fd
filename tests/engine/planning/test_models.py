"""Real architectures, unmodified, on the plan tier and as programs that a server admits."""

import pytest
import torch
import transformers
from tests.oracle import assert_same, loop

from abreast_engine import plan
from abreast_engine.programs.admission import load_program
from abreast_engine.programs.paths import Paths

TEXT = {
    "vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "intermediate_size": 32, "max_position_embeddings": 16, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def build(family, **options):
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **options)).eval()


def check(fn, examples):
    batched = plan(fn)
    assert_same(batched.map(examples, return_exceptions=True), loop(fn, examples))
    assert "every op is batched by a rule" in batched.explain()
    assert "lower tier" not in batched.explain()
    load_program(Paths(fn).route(examples[0])[0].program.to_bytes())
    return batched.explain()


@pytest.mark.parametrize("family", ["bert", "mpnet", "gpt2", "llama"])
def test_text_model_is_packed(family):
    model = build(family, **TEXT)
    examples = [torch.randint(3, 50, (length,)) for length in (5, 9, 5, 1, 12, 30)] + [
        torch.tensor([3, 99, 4])
    ]
    assert "packed: " in check(lambda ids: model(ids[None]).last_hidden_state[0], examples)


def test_decoder_returns_its_whole_output():
    model = build("llama", **TEXT)
    examples = [torch.randint(3, 50, (1, length)) for length in (5, 9, 5)]
    batched = plan(model)
    for actual, expected in zip(batched.map(examples), loop(model, examples), strict=True):
        assert_same(actual.last_hidden_state, expected.last_hidden_state)
        assert_same(actual.past_key_values.layers[0].keys, expected.past_key_values.layers[0].keys)
    assert batched.tier == "plan"


def test_resnet_has_its_batch_norms_folded():
    model = build("resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    for name, statistic in model.named_buffers():
        if "running" in name:
            statistic.uniform_(0.5, 1.5)
    images = torch.randn(4, 3, 32, 32)
    images[1, 0, 5, 5] = torch.nan
    assert " mul" not in check(lambda x: model(x[None]).pooler_output[0], list(images))


def test_resnet_takes_decoded_photos():
    model = build("resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    photos = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    check(lambda x: model(x[None].permute(0, 3, 1, 2) / 255).pooler_output[0], list(photos))


def test_intricate_sizes_are_fixed_and_not_followed():
    model = build("swin", image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 1], window_size=4)
    assert "[3, 32, 32]" in check(lambda x: model(x[None]).pooler_output[0], list(torch.randn(3, 3, 32, 32)))
