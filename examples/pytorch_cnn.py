"""A small convolutional network in PyTorch, on scikit-learn's handwritten digits.

gingham run examples/pytorch_cnn.py [EPOCHS]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

digits = load_digits()
images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
loader = DataLoader(TensorDataset(images[:1472], labels[:1472]), batch_size=64, shuffle=True)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(256, 10),
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(int(sys.argv[1]) if sys.argv[1:] else 5):
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.4f}")

with torch.no_grad():
    guesses = model.eval()(images[1472:].to(device)).argmax(1).cpu()
print(f"accuracy on unseen digits: {(guesses == labels[1472:]).float().mean():.1%}")
