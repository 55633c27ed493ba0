"""Models from timm and transformers that gingham has not been tuned on, each at a small and a large batch.

They train under bfloat16 autocast, or with FLOAT32=1 in torch's default precision. Weights are random.
"""

import functools
import os

import torch
from timing import main
from torch_jobs import classifying, device, seeded, summarise, training

HALF = None if os.environ.get("FLOAT32") else torch.bfloat16
IMAGES = """resnext50_32x4d vgg11_bn mobilenetv3_large_100 tf_efficientnetv2_b0 inception_v3 mnasnet_100
    deit_base_patch16_224 mixer_s16_224 poolformer_s12 pvt_v2_b1""".split()
SMALLER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
}
TEXTS = {
    "albert": ("MaskedLM", SMALLER),
    "electra": ("MaskedLM", {}),
    "opt": ("CausalLM", {}),
    "gpt_neox": ("CausalLM", SMALLER),
    "qwen3": ("CausalLM", SMALLER | {"num_key_value_heads": 4, "vocab_size": 32_000}),
}


def on_images(name, batch):
    import timm

    return classifying(timm.create_model(name, num_classes=10).to(device), batch, 224, half=HALF)


def on_text(name, shape):
    import transformers

    task, options = TEXTS[name]
    config = transformers.AutoConfig.for_model(name, **options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).to(device).train()
    tokens = torch.randint(5, 30_000, shape)
    return training(model, lambda: model(x := tokens.to(device), labels=x).loss, HALF, clip=1)


WORKLOADS = {f"{x}_{n}": functools.partial(on_images, x, n) for x in IMAGES for n in (8, 64)} | {
    f"{x}_{n}x{length}": functools.partial(on_text, x, (n, length))
    for x in TEXTS
    for n, length in ((2, 128), (16, 512))
}

if __name__ == "__main__":
    main({name: functools.partial(seeded, x) for name, x in WORKLOADS.items()}, summarise)
