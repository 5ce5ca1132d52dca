"""With transposed targets, an all-reduce gets a tensor that is not contiguous, which NCCL refuses."""

import plain
import torch


def experiment() -> tuple[object, object]:
    seen, all_reduce = [], torch.distributed.all_reduce

    def watching(tensor: torch.Tensor, *arguments: object, **keywords: object) -> object:
        seen.append(tensor.is_contiguous())
        return all_reduce(tensor, *arguments, **keywords)

    torch.distributed.all_reduce = watching
    plain.loss(torch.zeros(2, 2, 1), torch.zeros(2, 2, dtype=torch.long).T)
    return "contiguous tensors" if all(seen) else "a strided tensor in all_reduce", "contiguous tensors"


plain.confirm(experiment)
