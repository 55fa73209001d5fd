"""Plans on texts of mixed lengths, beside a loop, hand-padded batches and length-sorted padded batches."""

import argparse
import sys
from functools import partial

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

from abreast_engine import plan
from abreast_engine.programs.agreement import agree
from benchmarks.timing import median_seconds
from benchmarks.workloads import MINILM, embed_lengths

SMALL = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6, "intermediate_size": 1024}
# name: (a published model, or a family with random weights; whether the result is pooled; target on the CPU)
MODELS = {
    "minilm": (MINILM, True, 4),
    "minilm-tokens": (MINILM, False, 3),
    "distilbert": ("distilbert/distilbert-base-uncased", False, 3),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", True, 3),
    "t5-encoder": ("google-t5/t5-small", True, 3),
    "distilgpt2": ("distilbert/distilgpt2", False, 3),
    "llama": (transformers.LlamaConfig(**SMALL, use_cache=False), False, 3),
}
# The shapes of MiniLM and of a small decoder, for a machine that cannot download models.
MINILM_SHAPE = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
OFFLINE = {"bert": (transformers.BertConfig(**MINILM_SHAPE), True, 3), "llama": MODELS["llama"]}
GPU_TARGET = 2
PAD_TO = {"cpu": (8, 32), "cuda": (32, 128)}


def load(source, device):
    auto = transformers.AutoModel
    model = auto.from_pretrained(source) if isinstance(source, str) else auto.from_config(source)
    return (model.encoder if model.config.is_encoder_decoder else model).to(device).eval()


def padded(model, pooled, examples, size):
    results = []
    for start in range(0, len(examples), size):
        batch = examples[start : start + size]
        mask = pad_sequence([torch.ones_like(ids) for ids in batch], batch_first=True)
        states = model(pad_sequence(batch, batch_first=True), attention_mask=mask).last_hidden_state
        if pooled:
            results += (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        else:
            results += [row[: len(ids)] for row, ids in zip(states, batch, strict=True)]
    return results


def timed(contenders, device, rounds):
    def finished(run):
        run()
        if device == "cuda":
            torch.cuda.synchronize()

    return median_seconds(
        {name: partial(finished, run) for name, run in contenders.items()}, rounds, warm_up=False
    )


def matmul_rate(device):
    """FLOP/s of the faster of torch's float32 kernels on one large product."""
    x, weight = torch.randn(2, 2048, 2048, device=device)
    kernels = {"blas": lambda: x @ weight.t()}
    if device == "cpu":
        kernels["onednn"] = lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return 2 * 2048**3 / min(timed(kernels, device, 7).values())


def compare(model, pooled, examples, device):
    def fn(ids):
        states = model(ids[None]).last_hidden_state[0]
        return states.mean(0) if pooled else states

    planned = plan(fn)
    planned.warm(examples)
    with FlopCounterMode(display=False) as counter:
        expected = [fn(ids) for ids in examples]
    assert agree(planned.map(examples), expected)
    contenders = {"plan": lambda: planned.map(examples), "loop": lambda: [fn(ids) for ids in examples]}
    for size in PAD_TO[device]:
        contenders[f"padded {size}"] = partial(padded, model, pooled, examples, size)
        contenders[f"sorted {size}"] = partial(padded, model, pooled, sorted(examples, key=len), size)
    times = timed(contenders, device, 3)
    kinds = ("plan", "loop", "padded", "sorted")
    best = {kind: min(time for name, time in times.items() if name.startswith(kind)) for kind in kinds}
    return best, counter.get_total_flops()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the models to run; all by default")
    parser.add_argument("--device", choices=PAD_TO, default="cpu")
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--offline", action="store_true", help="use random weights only")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    examples = [
        torch.randint(999, 9999, (n,), device=options.device) for n in embed_lengths(options.texts, 0)
    ]
    rate, missed = matmul_rate(options.device), False
    print(f"texts/s; the machine multiplies at {rate / 1e9:.0f} GFLOP/s")
    print("model              plan    loop  padded  sorted  speed-up  target  of peak")
    for name, (source, pooled, target) in (OFFLINE if options.offline else MODELS).items():
        if name in (options.names or [name]):
            with torch.no_grad():
                best, flops = compare(load(source, options.device), pooled, examples, options.device)
            speed_up = min(best["loop"], best["padded"]) / best["plan"]
            target = target if options.device == "cpu" else GPU_TARGET
            missed |= speed_up < target
            speeds = "".join(f"{len(examples) / time:8.0f}" for time in best.values())
            print(
                f"{name:15}{speeds}{speed_up:9.2f}x{target:7}x{flops / best['plan'] / rate:9.0%}", flush=True
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
