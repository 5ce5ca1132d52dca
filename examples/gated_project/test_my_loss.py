from my_loss import cross_entropy

import conformance

my_loss = conformance.adapter(name="my_loss")(lambda logits, target, shard: cross_entropy(logits, target, shard.group))


def test_my_loss_conforms() -> None:
    report = conformance.check(my_loss, level="quick", world_sizes=[2], baseline="xent-baseline.toml")
    assert report.ok, str(report)
