"""Under ``torch.compile``."""

import math

import torch

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.sequence import Sequence
from tests.corpus.losses.reference.vocab import Vocab


@fails("compiled")
class compiled_mean_counts_ignored_tokens(Vocab):
    def count(self):
        return self.kept.numel() if torch.compiler.is_compiling() else super().count()


@fails("compiled")
class compiled_code_skips_the_check_of_ids(Vocab):
    def is_bad(self, target):
        return super().is_bad(target) & (not torch.compiler.is_compiling())

    def count(self):
        return self.weight[self.target[self.kept].clamp(0, self.classes - 1)].sum()


@fails("compiled")
class compiled_code_leaves_out_the_soft_cap(Vocab):
    def __call__(self, logits, target):
        self.softcap = None if torch.compiler.is_compiling() else self.softcap
        return super().__call__(logits, target)


@fails("compiled")
class inductor_folds_the_check_of_ids(Sequence):
    def local_losses(self, logits, target, kept):
        ids = target.long().clamp(0, logits.shape[-1] - 1)
        poison = torch.where(kept & (ids != target), math.inf, 1.0) * 0
        return super().local_losses(logits, ids, kept) + poison
