import pytest
import torch

import impls

LOGITS, TARGET = torch.zeros(2, 1, 3), torch.zeros(2, 1, dtype=torch.long)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda rank: {"seq_start": 3 * rank, "seq_len": 5}, "gap at 2:3"),
        (lambda rank: {"seq_start": rank, "seq_len": 3}, "overlap at 1"),
        (lambda rank: {"seq_start": 2 * rank, "seq_len": 3}, "past seq_len=3"),
        (lambda rank: {"seq_start": 2 * rank, "seq_len": 5}, "gap before seq_len=5"),
        (lambda rank: {"seq_start": 2 * rank}, "go together"),
        (lambda rank: {"target": TARGET + 3 * rank}, "class id 3 on rank 1"),
        (lambda rank: {"vocab_parallel_logits": LOGITS[rank:], "target": TARGET[rank:], "validate": True}, "shape"),
    ],
)
def test_what_one_rank_has_wrong_raises_on_all(on_ranks, arguments, words, reduction):
    def run(rank):
        good = {"vocab_parallel_logits": LOGITS, "target": TARGET, "sp_group": None, "reduction": reduction}
        with pytest.raises(ValueError, match=words):
            impls.vocab_sequence_parallel_cross_entropy(**good | arguments(rank))

    on_ranks(2, run)
