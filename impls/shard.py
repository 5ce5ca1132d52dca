"""One rank's part in a loss: which classes it holds, and how a call's options apply to them."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from impls import headers, stats
from impls.groups import Groups
from impls.kernels import backends
from impls.options import Options


@dataclass(frozen=True)
class ClassShard:
    """Classes ``start:start + width`` of every token. The tensors are the kernels' arguments."""

    options: Options
    groups: Groups
    start: int
    width: int
    real: int  # columns before the padding
    kept: Tensor  # [...] bool: not ignored
    ids: Tensor  # [...] int64: the target, or 0 where ignored
    column: Tensor
    weights: Tensor | None
    inverse_temperature: Tensor | None
    softcap: float | None
    spread: bool
    moment: bool
    backend: str

    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.column, self.weights, self.inverse_temperature

    def settings(self) -> tuple[int, float | None, bool, bool, str]:
        return self.real, self.softcap, self.spread, self.moment, self.backend

    def tokens(self, part: slice) -> "ClassShard":
        """The same for a range of the first token axis."""
        inverse = None if self.inverse_temperature is None else self.inverse_temperature[part]
        return replace(
            self, kept=self.kept[part], ids=self.ids[part], column=self.column[part], inverse_temperature=inverse
        )

    def slopes(self, output: stats.Output) -> Tensor:
        """The output's slopes to the logits as they were given, before the temperature."""
        return output.slopes if self.inverse_temperature is None else output.slopes * self.inverse_temperature

    def header(self, start: int, size: int) -> Tensor:
        return headers.make(start, size, self.ids, self.options.temperature)

    def merge(self, local: Tensor, loud: bool) -> tuple[stats.Merged, Tensor]:
        """Whole rows' statistics from this rank's, and the number of classes. One all-gather."""
        shards, all_headers = stats.exchange(local, self.header(self.start, self.width), self.groups)
        weight = self.options.class_weight
        classes = headers.judge(
            all_headers, "vocab", None, self.options.vocab_size, None if weight is None else len(weight), loud
        )
        scale = self.inverse_temperature if self.softcap is None else None
        return stats.merge(shards, scale, self.spread, self.moment, headers.spoiler(classes)), classes

    def token_weights(self) -> Tensor:
        """What each token counts for in the mean, in fp64."""
        weight = self.options.class_weight
        if weight is None:
            return self.kept.double()
        # Clamped, so that a bad id is the headers' to report and not a device assert.
        return torch.where(self.kept, weight.take(self.ids.clamp(0, len(weight) - 1)).double(), 0)

    def loss(self, rows: stats.Merged, classes: Tensor) -> stats.Output:
        smoothing = self.options.label_smoothing
        return stats.loss(
            rows,
            self.token_weights() * (1 - smoothing) if smoothing else self.token_weights(),
            smoothing / classes if smoothing else None,
            self.options.z_loss,
            self.kept,
        )


def describe(
    target: Tensor, options: Options, groups: Groups, start: int, width: int, moment: bool = False
) -> ClassShard:
    """Never raises for a bad range or class id, which one rank may have alone: ``merge`` does."""
    ids = target.long()
    if options.ignore_index is None:
        kept = torch.ones_like(ids, dtype=torch.bool)
    else:
        kept = ids != options.ignore_index
        ids = ids * kept
    real = width if options.vocab_size is None else max(0, min(width, options.vocab_size - start))

    weights = None
    if options.class_weight is not None and options.label_smoothing:
        weights = own_weights(options.class_weight, start, width)

    inverse = None
    if isinstance(options.temperature, Tensor):
        inverse = options.temperature.detach().double().reciprocal()
        inverse = inverse.reshape(ids.shape) if inverse.ndim else inverse.expand(ids.shape)
    elif options.temperature != 1:
        inverse = torch.full_like(ids, 1 / float(options.temperature), dtype=torch.float64)

    return ClassShard(
        options=options,
        groups=groups,
        start=start,
        width=width,
        real=real,
        kept=kept,
        ids=ids,
        column=ids - start,
        weights=weights,
        inverse_temperature=inverse,
        softcap=None if options.softcap is None else float(options.softcap),
        spread=bool(options.label_smoothing > 0),
        moment=moment,
        backend=backends.choose(options.backend, target.device),
    )


def own_weights(class_weight: Tensor, start: int, width: int) -> Tensor:
    """This shard's ``[width]`` of the class weights, with 0 where there are none."""
    weights = class_weight.detach()[max(start, 0) :][:width]
    return F.pad(weights, (0, width - len(weights)))


def reduce(losses: Tensor, shard: ClassShard) -> Tensor:
    """Apply the reduction to per-token losses that this rank holds whole, or to their sum."""
    if shard.options.reduction == "none":
        return losses
    return losses.sum() if shard.options.reduction == "sum" else losses.sum() / shard.token_weights().sum()
