import pytest
import torch

import conformance


def loss(logits, target, shard, **options):
    return logits


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"layout": "vocabulary"}, "did you mean 'vocab'"),
        ({"supports": {"label_smooting"}}, "did you mean 'label_smoothing'"),
        ({"support": set()}, "did you mean 'supports'"),
        ({"tolerance": 1}, "no keyword 'tolerance'"),
        ({"reductions": ["Mean"]}, "did you mean 'mean'"),
        ({"reductions": []}, "nothing could be checked"),
        ({"returns": ["logprobs"]}, "did you mean 'log_probs'"),
        ({"returns": {"loss", "entropy"}}, "not a set"),
        ({"returns": ["entropy"], "reductions": ["mean"]}, "no 'loss'"),
        ({"conventions": {"smoothing": "other"}}, "did you mean 'others'"),
        ({"conventions": {"smothing": "others"}}, "did you mean 'smoothing'"),
        ({"dtypes": [torch.int8]}, "unknown value 'int8'"),
        ({"world_sizes": [0]}, "positive integers"),
        ({"setup": "init"}, "must be a function"),
        ({"name": 5}, "name must be a string"),
        ({"imports": 5}, "names of modules"),
        ({"operation": "crossentropy"}, "did you mean 'cross_entropy'"),
        ({"env": {"A": 1}}, "strings"),
        ({"layout": "linear"}, r"would be called as loss\(hidden, weight, target, shard\)"),
    ],
)
def test_a_wrong_declaration_is_named(keywords, words):
    with pytest.raises(conformance.DeclarationError, match=words):
        conformance.adapter(**keywords)(loss)


def test_the_decorator_needs_its_parentheses():
    with pytest.raises(conformance.DeclarationError, match="parentheses"):
        conformance.adapter(loss)


def test_a_function_must_take_the_options_it_declares():
    with pytest.raises(conformance.DeclarationError, match="unexpected keyword argument 'z_loss'"):
        conformance.adapter(supports="z_loss")(lambda logits, target, shard: logits)


def test_dtypes_may_be_spelled_any_way_and_the_adapter_stays_callable():
    adapter = conformance.adapter(dtypes=[torch.float16, "bfloat16", "fp32"])(loss)
    assert adapter.dtypes == {"fp16", "bf16", "fp32"}
    assert adapter(1, 2, 3) == 1
