"""The benchmark's records: the workload to measure, and the resulting figures."""

from dataclasses import dataclass
from typing import Any

PRODUCT_ROWS = 8192  # the most tokens for which the bare products are timed


@dataclass(frozen=True)
class Work:
    """One workload to time. ``vocab`` is the whole vocabulary; ``width`` is the hidden size of linear losses."""

    tokens: int
    vocab: int
    dtype: str
    world_size: int
    width: int | None = None
    computes: str = "cross_entropy"  # or another result of ``workload.computes``
    ignored: float = 0.0  # the fraction of tokens that are ignored
    softcap: float | None = None
    candidates: int | None = None  # the size of each token's sampled set, if the softmax is over that alone

    def __str__(self) -> str:
        hidden = f" from width {self.width}" if self.width else ""
        what = "" if self.computes == "cross_entropy" else f"{self.computes}, "
        ignored = f", {100 * self.ignored:g}% ignored" if self.ignored else ""
        sizes, cap = f"{self.tokens:,} x {self.vocab:,}{hidden}", f", soft cap {self.softcap:g}" if self.softcap else ""
        kept = f", {self.candidates} candidates" if self.candidates else ""
        return f"{what}{sizes}{kept}{ignored}{cap}, {self.dtype}, {self.world_size} rank(s)"


@dataclass(frozen=True)
class Timing:
    """The median and quartiles over the repeats, in milliseconds. Each repeat counts its slowest rank."""

    median: float
    low: float  # the quartiles
    high: float


@dataclass(frozen=True)
class Row:
    """The result of one implementation on one workload. It has times only if its loss and gradient were right."""

    implementation: str
    work: Work
    status: str  # measured, wrong, failed or unsupported
    message: str = ""
    peer: bool = False
    backend: str | None = None
    device: str | None = None
    forward: Timing | None = None
    backward: Timing | None = None
    total: Timing | None = None
    limit: Timing | None = None  # one read and one clone of a rank's logits, or three bare products, in those rounds
    input_bytes: int | None = None  # of the busiest rank's differentiable inputs
    peak_bytes: int | None = None  # beyond the inputs; None where it cannot be measured
    extra_bytes: int | None = None  # beyond the inputs and their gradients
    bytes_per_second: float | None = None  # two reads and a write of the logits
    copy_bytes_per_second: float | None = None  # a read and a write, by a clone
    collectives: dict[str, Any] | None = None
    launches: int | None = None  # see ``launches.count``
    flops_per_second: float | None = None  # counting only the matmuls that any fused loss needs
    product_flops_per_second: float | None = None  # of the bare products, in the same rounds
    # On a GPU only. ``total`` starts on an idle GPU, which waits for the host; these split GPU from host time.
    kernels: Timing | None = None  # forward and backward, when the host has queued them beforehand
    host: Timing | None = None  # what the host takes to queue them
    kernel_bytes_per_second: float | None = None  # the four rates above, over the times of kernels alone
    kernel_copy_bytes_per_second: float | None = None
    kernel_flops_per_second: float | None = None
    kernel_product_flops_per_second: float | None = None
