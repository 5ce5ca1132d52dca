"""The losses inside a Hugging Face causal language model. Neither transformers nor peft is ever imported.

``fusing`` hooks into the model. While the model has labels, its ``head`` returns ``lazy_logits``, which hold a
``formula`` in place of numbers. The ``loss`` takes the formula fused, and any other reader gets the real logits.
"""

from impls.huggingface.fusing import fuse_head, unfuse_head
from impls.huggingface.head import FusedHead
from impls.huggingface.loss import CausalLMLoss, causal_lm_loss

__all__ = ["CausalLMLoss", "FusedHead", "causal_lm_loss", "fuse_head", "unfuse_head"]
