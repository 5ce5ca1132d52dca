"""An fp32 weight under autocast is refused."""

import loading
import plain
import torch
import torch.distributed as dist


def experiment() -> tuple[object, object]:
    library = loading.whole("liger_kernel.ops.fused_linear_scaled_cross_entropy")
    torch.Tensor.is_cuda = True  # which it tests first
    inputs = torch.ones(1, 1, dtype=torch.bfloat16), torch.zeros(2, 1), torch.tensor([0])
    try:
        with torch.autocast("cpu", torch.bfloat16):
            library.LigerFusedLinearScaledCrossEntropyTPFunction.apply(*inputs, dist.group.WORLD)
    except TypeError as error:
        return f"TypeError: {error}", "a loss"
    return "a loss", "a loss"


plain.confirm(experiment)
