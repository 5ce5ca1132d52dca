"""The losses inside a Hugging Face causal language model. It never imports transformers, peft or trl.

``fusing`` adds hooks to the model. While the model has labels, its head (``head``) returns a placeholder for the logits
(``lazy_logits``), which records how to compute them (``formula``) in place of their values. The loss (``loss``)
computes that formula fused, and any other code that reads the placeholder gets the real logits.

Fused or not, the model's ``loss_function`` is a ``ModelLoss`` (``model_loss``), whose hooks refuse a training step that
leaves an option out. ``assigning`` sets one when a ``CausalLMLoss`` is assigned.

trl never calls that loss, and has a place of its own for a fused head, which ``trl_head`` takes.
"""

from impls.huggingface.assigning import CausalLMLoss, causal_lm_loss
from impls.huggingface.fusing import fuse_head, unfuse_head
from impls.huggingface.trl_head import fuse_trainer

__all__ = ["CausalLMLoss", "causal_lm_loss", "fuse_head", "fuse_trainer", "unfuse_head"]
