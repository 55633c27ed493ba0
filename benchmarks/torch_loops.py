"""Plain training loops in PyTorch, with fixed shapes and with TF32 off.

Each step copies its batch, takes an AdamW step and reads its loss.
"""

import functools

import torch
import torch.nn.functional as F
import torchvision
import transformers
from timing import main
from torch import nn
from torch_jobs import device, summarise

torch.backends.cudnn.allow_tf32 = False


def classifying(model, batch, *shape):
    return (
        model,
        (torch.rand(batch, *shape), torch.arange(batch) % 10),
        lambda x, y: F.cross_entropy(model(x), y),
    )


def mnist_cnn():
    layers = [
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
    ]
    return classifying(
        nn.Sequential(*layers, nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)), 128, 1, 28, 28
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(128, 256, 2, batch_first=True), nn.Linear(256, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def gpt2():
    config = transformers.GPT2Config(n_layer=6, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = transformers.GPT2LMHeadModel(config)
    return (
        model,
        (torch.randint(50_000, (8, 512)),),
        lambda tokens: model(tokens, labels=tokens).loss,
    )


# name: (build, the type to autocast to)
MODELS = {
    "mnist_cnn": (mnist_cnn, None),
    "lstm": (lambda: classifying(Recurrent(), 64, 100, 128), None),
    "mobilenet_v2": (
        lambda: classifying(
            torchvision.models.mobilenet_v2(num_classes=10, dropout=0), 32, 3, 224, 224
        ),
        None,
    ),
    "resnet50": (
        lambda: classifying(torchvision.models.resnet50(num_classes=10), 32, 3, 224, 224),
        None,
    ),
    "resnet50_float16": (
        lambda: classifying(torchvision.models.resnet50(num_classes=10), 64, 3, 224, 224),
        torch.float16,
    ),
    "gpt2_bfloat16": (gpt2, torch.bfloat16),
}


def training(build, half):
    torch.manual_seed(0)
    model, batch, loss_of = build()
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-4)
    scaler = torch.amp.GradScaler(device, enabled=half == torch.float16)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, half, enabled=half is not None):
            loss = loss_of(*(x.to(device) for x in batch))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return step


if __name__ == "__main__":
    main({name: functools.partial(training, *x) for name, x in MODELS.items()}, summarise)
