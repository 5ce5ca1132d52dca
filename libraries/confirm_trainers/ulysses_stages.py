"""Under Ulysses, the same loss gives a gradient under ZeRO-3 that is that of ZeRO-2 divided by the ranks."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.utils import safe_get_full_fp32_param
from plain_step import IDS, LABELS, confirm, llama, row_losses, weights_of
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

deepspeed.comm.torch.build_shm_op = lambda: None  # an extension that would have to be compiled


def experiment() -> tuple[list[float], list[float]]:
    deepspeed.init_distributed(auto_mpi_discovery=False)
    plain_attention = ALL_ATTENTION_FUNCTIONS["sdpa"]
    mpu = UlyssesSPAttentionHF.register_with_transformers(llama(), "sdpa", 2, len(IDS))
    ulysses_attention = ALL_ATTENTION_FUNCTIONS["sdpa"]
    whole = IDS, torch.arange(8).repeat(2, 1), F.pad(LABELS[:, 1:], (0, 1), value=-100)
    ids, positions, labels = (each.chunk(2, 1)[dist.get_rank()].contiguous() for each in whole)

    def weight_at(stage: int) -> float:
        def step() -> None:
            ALL_ATTENTION_FUNCTIONS["sdpa"] = ulysses_attention
            config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0}
            config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000}}
            config |= {"zero_allow_untested_optimizer": True}
            optimizer = torch.optim.SGD((sharded := llama()).parameters(), lr=1)
            engine, *_ = deepspeed.initialize(model=sharded, optimizer=optimizer, config=config, mpu=mpu)
            logits = engine(input_ids=ids, position_ids=positions).logits
            engine.backward(F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum") / 8)
            engine.step()
            for kept, trained in zip(model.parameters(), sharded.parameters(), strict=True):
                kept.data = safe_get_full_fp32_param(trained)

        model, ALL_ATTENTION_FUNCTIONS["sdpa"] = llama(), plain_attention
        return weights_of(lambda each: [sum(row_losses(each)) / 8], model, step)[0]

    return [weight_at(2), weight_at(3)], [1, 1]


confirm(experiment, ranks=2)
