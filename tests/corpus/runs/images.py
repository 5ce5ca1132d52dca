"""A script with images, BatchNorm, and a moving average of its weights that it never calls."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

from tests.corpus.runs.script import Script


class Images(Script):
    momentum, decay, channels_last, size = 0.1, 0.99, False, 4

    def train(self):
        torch.manual_seed(0)
        layers = [
            (nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made, momentum=self.momentum), nn.ReLU())
            for given, made in ((3, 16), (16, 32))
        ]
        model = nn.Sequential(*layers[0], *layers[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
        if self.channels_last:  # whose kernels sum less precisely
            model.to(memory_format=torch.channels_last)
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(self.decay))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(self.steps):
            F.cross_entropy(model(torch.randn(64, 3, self.size, self.size)), torch.randint(10, (64,))).backward()
            optimizer.step()
            optimizer.zero_grad()
            average.update_parameters(model)
