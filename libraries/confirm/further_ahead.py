"""Megatron's loss for one head of multi-token prediction, called directly."""

import types

import loading
import torch
import torch.nn.functional as F
from torch import Tensor


def backward(logits: Tensor, labels: list[int], mask: list[int]) -> Tensor:
    """Back-propagate the head's ``logits[S, V]``, and return the sum that Megatron attaches to the main head."""
    config = types.SimpleNamespace(
        mtp_num_layers=1, mtp_loss_scaling_factor=1.0, mtp_detach_heads=False, calculate_per_token_loss=True
    )
    main = loading.whole("megatron.core.transformer.multi_token_prediction").process_mtp_loss(
        hidden_states=torch.cat([torch.zeros_like(logits), logits])[:, None],
        labels=torch.tensor([labels]),
        loss_mask=torch.tensor([mask]).float(),
        output_layer=lambda hidden, **_: (hidden, None),
        output_weight=None,
        runtime_gather_output=None,
        is_training=False,
        compute_language_model_loss=lambda ids, own: F.cross_entropy(own[:, 0], ids[0], reduction="none")[None],
        config=config,
    )
    (attached,) = main.grad_fn.saved_tensors
    main.backward(torch.zeros_like(main))
    return attached.sum()
