"""The precision that a script computes in, which decides how large one rounding is."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

NARROW = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def of_call(module: nn.Module | None, result: Tensor) -> str:
    """Return the precision of a call that has just returned ``result``. fp64 counts as fp32."""
    device = result.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else result.dtype
    if dtype in NARROW:
        return NARROW[dtype]
    if device != "cuda":
        matmul = getattr(torch.backends.mkldnn, "matmul", None)
        return _of_cpu_products(getattr(matmul, "fp32_precision", "none"))
    is_cudnn = isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase)
    backend: Any = torch.backends.cudnn if is_cudnn else torch.backends.cuda.matmul
    settings = getattr(backend, "conv", backend)
    is_tf32 = settings.fp32_precision == "tf32" if hasattr(settings, "fp32_precision") else backend.allow_tf32
    return "tf32" if is_tf32 else "fp32"


@functools.cache
def _of_cpu_products(setting: str) -> str:
    """Return the precision of an fp32 product under oneDNN's present setting, which most CPUs ignore."""
    narrow = {"tf32": "tf32", "bf16": "bf32"}.get(setting)
    if narrow is None:
        return "fp32"
    values = torch.eye(256, dtype=torch.float32, device="cpu") * (1 + 2.0**-20)
    return "fp32" if (values @ values.sign()).equal(values) else narrow


def of_gradients(gradients: Iterable[Tensor]) -> str | None:
    """Return the 16-bit precision that holds some matrix's fresh gradient exactly, if one does.

    That shows an autocast inside compiled code, where the recorder sees no module.
    """
    for gradient in gradients:
        sample = gradient.flatten()[:4096]
        for dtype, name in NARROW.items():
            if gradient.ndim > 1 and sample.count_nonzero() >= 64 and torch.equal(sample.to(dtype).to(sample), sample):
                return name
    return None
