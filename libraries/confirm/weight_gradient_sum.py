"""The weight gradient is summed over the chunks in bf16."""

import heads
import loading
import plain
import torch


def experiment() -> tuple[object, object]:
    chunk = 1 if plain.LIBRARY == "verl" else 512  # Liger's is fixed
    hidden, target = torch.zeros(512 * chunk, 1, dtype=torch.bfloat16), torch.zeros(512 * chunk, dtype=torch.long)
    hidden[::chunk] = 1
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    if plain.LIBRARY == "verl":
        function = loading.whole("verl.utils.experimental.torch_functional").FusedLinearForPPO(chunk_size=chunk)
        log_probs, _ = function(hidden, weight, target)
    else:
        log_probs = -heads.liger_sharded(hidden, weight, target)
    log_probs.sum().backward()
    return weight.grad, torch.tensor([0.5, -0.5]) * 512


plain.confirm(experiment, ranks=1)
