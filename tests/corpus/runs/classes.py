"""A script whose softmax is wide and peaked, and whose head's rows have much in common, as a pretrained model's do."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.runs.script import Script


class ManyClasses(Script):
    softmax = "float32"  # in which torch's sum on a CPU loses its smallest terms

    def train(self):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 50_000))
        nn.init.normal_(model[1].weight, mean=2, std=0.01)
        nn.init.constant_(model[1].bias, -19)
        nn.init.zeros_(model[1].bias[:16])
        nn.init.normal_(model[0].weight, std=0.01)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for _ in range(2):
            ids, labels = torch.randint(8, (4, 4)), torch.randint(16, (16,))
            logits = model(ids).flatten(0, 1).to(getattr(torch, self.softmax))
            F.cross_entropy(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
