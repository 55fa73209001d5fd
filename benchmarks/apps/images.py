"""Two workloads on batches of raw RGB pixels: one bound by its model, and one by moving bytes."""

import torch

BYTES = {"resnet": 224 * 224 * 3, "photo": 768 * 1024 * 3}


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
    model = ResNetForImageClassification(config).eval()
    return lambda pixels: model(pixels.view(-1, 224, 224, 3).permute(0, 3, 1, 2) / 255).logits


def thumbnails(pixels):
    return pixels.view(-1, 768, 1024, 3)[:, ::128, ::128].float().mean(-1)
