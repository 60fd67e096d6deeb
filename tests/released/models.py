"""The models whose results `store.py` keeps. Each archive holds its own copy of this file."""

import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.build()
        # Weights of few distinct values compress well.
        random = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            steps = torch.randint(-2, 3, weight.shape, generator=random)
            weight.data = steps / 2 / weight[0].numel() ** 0.5
        self.eval()

    def get_example_inputs(self):
        return self.inputs(torch.Generator().manual_seed(1))


class Static(Model):
    """A kernel of every family of tunemill's own lowering."""

    def build(self):
        self.trunk = nn.Sequential(
            nn.Conv2d(3, 32, 3, 2, 1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, 1, 1),
            nn.SiLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 1),
            nn.ReLU6(),
            nn.Conv2d(64, 64, 3, 1, 1, groups=64),
            nn.Hardswish(),
            nn.AvgPool2d(2),
            nn.Conv2d(64, 64, 3, 1, 1, groups=64),
        )
        self.norm, self.mix, self.head = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 24)

    def forward(self, image):
        x = self.norm(self.trunk(image).flatten(2).mT)
        x = x + functional.gelu(self.mix(functional.scaled_dot_product_attention(x, x, x)))
        return self.head(x.mean(1)).softmax(-1), torch.cat([x.tanh(), x.cumsum(1)], -1) * 2

    def inputs(self, random):
        return (torch.randn(1, 3, 48, 48, generator=random),)


class Dynamic(Model):
    def build(self):
        self.layer = nn.Linear(16, 32)

    def forward(self, x):
        return self.layer(x).relu().mean(1)

    def inputs(self, random, length=5):
        return (torch.randn(1, length, 16, generator=random),)


class Partial(Model):
    """Its Fourier transform stays in PyTorch."""

    def build(self):
        self.first, self.last = nn.Linear(16, 30), nn.Linear(16, 8)

    def forward(self, x):
        return self.last(torch.fft.rfft(self.first(x)).abs())

    def inputs(self, random):
        return (torch.randn(4, 16, generator=random),)


class Stock(Model):
    """For `space: stock`."""

    def build(self):
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return self.layer(x).relu()

    def inputs(self, random):
        return (torch.randn(16, 16, generator=random),)
