"""The checksums by which ranks find out that they were called with different arguments.

They travel in the *header* of the buffer that each rank all-gathers anyway. Every back end computes the same three:

    SETTINGS     the options that are numbers or words
    CONSTANTS    the tensors that do not belong to a token: the class weights, ``num_tokens`` and a 0-d temperature
    TOKENS       the tokens' shape, and each kept token's target, temperature and ``token_checksum``

Tensors are summed as int64 words, with overflow: word i adds ``scramble(word + (i + 1) * STEP)``. The sum's low bits
fit an fp64 number exactly. A call with no other rank has no ``options.settings``, and its checksums are 0.
"""

import functools
import hashlib

import torch
from torch import Tensor

from impls.kernels.options import DIVERGENCES, NO_ID, Options

STEP, MULTIPLIER = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9  # any large odd numbers; ``native.h`` repeats these three
LOW_BITS = 2**52 - 1


def describe(options: Options) -> str:
    """Return the text that SETTINGS is the checksum of, which an error shows too."""
    named = {
        "temperature": options.temperature,
        "softcap": options.softcap or None,
        "label_smoothing": options.label_smoothing,
        "z_loss": options.z_loss,
        "vocab_size": options.vocab_size or None,
        "reduction": options.reduction,
        "return_entropy": options.with_entropy,
        "return_predictions": options.with_predictions,
        "divergence": DIVERGENCES[options.divergence],
        "beta": options.beta,
    }
    words = [f"{name}={value}" for name, value in named.items()]
    return ", ".join([*words, options.settings.format(*options.integer_settings)])


def on_the_host(options: Options) -> tuple[int, int]:
    """Return the two checksums that need no tensor: SETTINGS, and that of the tokens' shape. Both are above 0."""
    return _of_text(describe(options)), _of_text(str(options.token_shape))


@functools.lru_cache(maxsize=256)
def _of_text(text: str) -> int:
    return 1 + int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())


def scramble(words: Tensor) -> Tensor:
    """Map int64 words to words that look random, so that a change in one cannot cancel a change in another."""
    words = (words >> 32).bitwise_xor_(words).mul_(MULTIPLIER)
    return words.bitwise_xor_(words >> 32)


def terms(words: Tensor) -> Tensor:
    """Return what each of ``words[..., n]`` adds to a checksum that depends on their order."""
    return scramble(words + STEP * torch.arange(1, words.shape[-1] + 1, device=words.device))


def total(added: Tensor, seed: Tensor | int = 0) -> Tensor:
    """Sum ``added[..., n]`` into an fp64 checksum ``[...]``."""
    return ((added.sum(-1) + seed) & LOW_BITS).double()


def of_reported_ids(options: Options, of_each_token: Tensor) -> Options:
    """Return ``options`` for a loss with k ids per token, whose ranks compare one id and one checksum per token."""
    return including(options, of_each_token)._replace(ignores=True, ignore_index=NO_ID)


def including(options: Options, of_each_token: Tensor) -> Options:
    """Return options under which the ranks also compare this fp64 number of each token, ``[tokens]``."""
    earlier = options.token_checksum
    return options._replace(token_checksum=of_each_token if earlier is None else earlier + of_each_token)
