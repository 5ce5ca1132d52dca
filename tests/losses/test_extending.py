"""A check of a loss and an operation are each one file. Each test runs alone, as importing that file registers it."""

import textwrap

import pytest

CHECK = """
    import tests.toys.repeatable, conformance, torch
    from tests.corpus.losses.gathered import gathered

    calls = []

    @conformance.adapter()
    def drifts(logits, target, shard):
        calls.append(None)
        loss = gathered(logits, target, shard)
        return loss + len(calls) * 2.0**-23

    for adapter in (gathered, drifts):
        report = conformance.check(adapter, k="w2-fp32-repeated")
        print([result.status for result in report.results if result.check == "repeatable"])
"""
OPERATION = """
    import conformance, torch, tests.toys.log_sum_exp
    from tests.corpus.losses.gathered import Gather

    def imports_it(function):
        return conformance.adapter(operation="log_sum_exp", imports="tests.toys.log_sum_exp")(function)

    def right(logits, shard):
        return Gather.apply(logits, shard, -1).double().logsumexp(-1)

    def local(logits, shard):
        return logits.double().logsumexp(-1)

    for function in (right, local):
        report = conformance.check(imports_it(function), level="quick", world_sizes=[2], k="fp32 and not compiled")
        print(sorted({failure.check for failure in report.failures}), report.exit_code)
"""


@pytest.mark.slow
def test_a_check_from_one_file(python):
    done = python("-c", textwrap.dedent(CHECK))
    assert done.stdout == "['passed']\n['failed']\n", done.stderr


@pytest.mark.slow
def test_an_operation_from_one_file(python):
    done = python("-c", textwrap.dedent(OPERATION))
    assert done.stdout == "[] 0\n['agreement', 'gradient', 'loss'] 1\n", done.stderr
