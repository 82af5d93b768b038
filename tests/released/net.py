"""The models behind the stored files."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = (
            nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(4),
        )
        self.up, self.up_bn = nn.ConvTranspose2d(4, 4, 2, 2, groups=2), nn.BatchNorm2d(4)
        self.fc = nn.Linear(4, 3)
        for norm in (self.bn, self.up_bn):
            norm.running_mean.copy_(torch.linspace(-1, 1, 4))

    def forward(self, x):
        y = self.bn(self.conv(x)).relu()
        y[:, :1].mul_(2)
        if y.shape[2] > 4:
            y = F.max_pool2d(y, 2)
        return self.fc(self.up_bn(self.up(y)).relu().mean((2, 3)))


class Dense(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 3))


class Counting(Dense):
    def forward(self, x):
        return super().forward(x), x.shape[0]
