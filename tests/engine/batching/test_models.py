"""Real architectures, unmodified, with nothing looped."""

import pytest
import torch
import transformers
from tests.engine.batching.compare import check, randn
from torch import nn
from torch.func import functional_call, grad

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = SIZES | {"vocab_size": 50, "max_position_embeddings": 32}
IDS = torch.randint(3, 50, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) < torch.tensor([[7], [4], [6]])).long()
WITH_MASK = {"input_ids": IDS, "attention_mask": MASK}
IMAGES = {"pixel_values": randn(3, 3, 16, 16)}
SPEECH = SIZES | {
    "conv_dim": (8, 8),
    "conv_stride": (3, 2),
    "conv_kernel": (5, 3),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
SEQ2SEQ = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "vocab_size": 50,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

TRANSFORMERS = {
    "bert": (TEXT, WITH_MASK),
    "roberta": (TEXT, WITH_MASK),
    "distilbert": ({"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24, "vocab_size": 50}, WITH_MASK),
    "modernbert": (TEXT | TOKENS | {"num_hidden_layers": 2, "local_attention": 4}, WITH_MASK),
    "gpt2": ({"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 50} | TOKENS, WITH_MASK),
    "llama": (TEXT | {"num_key_value_heads": 1}, WITH_MASK),
    "mistral": (TEXT | {"num_key_value_heads": 1, "sliding_window": 3}, WITH_MASK),
    "t5": (
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 50},
        WITH_MASK | {"decoder_input_ids": IDS[:, :4]},
    ),
    "bart": (SEQ2SEQ | {"max_position_embeddings": 32}, WITH_MASK),
    "vit": (SIZES | {"image_size": 16, "patch_size": 8}, IMAGES),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, IMAGES),
    "convnext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, IMAGES),
    "swin": (
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2, 1],
            "num_heads": [2, 2],
            "window_size": 4,
        },
        IMAGES,
    ),
    "wav2vec2": (
        SPEECH,
        {
            "input_values": randn(3, 60),
            "attention_mask": (torch.arange(60) < torch.tensor([[60], [40], [50]])).long(),
        },
    ),
    "whisper": (
        SEQ2SEQ | TOKENS | {"num_mel_bins": 4, "max_source_positions": 6, "decoder_start_token_id": 1},
        {"input_features": randn(3, 4, 12), "decoder_input_ids": IDS},
    ),
}

SEQUENCES, PADDING = randn(3, 7, 8), MASK == 0
TORCH = {
    "lstm": lambda: (nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), {"input": SEQUENCES}),
    "gru": lambda: (nn.GRU(8, 6, 2, batch_first=True), {"input": SEQUENCES}),
    "attention": lambda: (
        nn.MultiheadAttention(8, 2, batch_first=True),
        {"query": SEQUENCES, "key": SEQUENCES, "value": SEQUENCES + 1, "key_padding_mask": PADDING},
    ),
    "encoder": lambda: (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2),
        {"src": SEQUENCES, "src_key_padding_mask": PADDING},
    ),
}


@pytest.fixture(scope="module", params=[*TRANSFORMERS, *TORCH])
def case(request):
    """The weights, a function of them and one example, and three examples."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if request.param in TORCH:
            model, inputs = TORCH[request.param]()
        else:
            options, inputs = TRANSFORMERS[request.param]
            model = transformers.AutoModel.from_config(
                transformers.AutoConfig.for_model(request.param, **options)
            )
    model.eval()

    def forward(weights, *example):
        named = {name: value[None] for name, value in zip(inputs, example, strict=True)}
        args = (named.pop("input"),) if "input" in named else ()
        return functional_call(model, weights, args, named)[0][0]

    return dict(model.named_parameters()), forward, inputs.values()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors is in prototype")
def test_forward(case, mode):
    _, forward, inputs = case
    with mode():
        check(lambda *example: forward({}, *example), *inputs)


def test_per_example_gradients(case):
    weights, forward, inputs = case
    weights = {name: weight.detach() for name, weight in weights.items()}
    gradient = grad(lambda weights, *example: forward(weights, *example).sin().mean())
    check(lambda *example: gradient(weights, *example), *inputs)
