"""Measure the speed and memory of ``impls`` on a CPU, beside every library: ``python -m libraries.targets``."""

import argparse
import json
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import conformance
import impls
from libraries.environments import PEERS, ROOT, activated, build

Rows = dict[str, dict[str, Any]]


class Bench:
    def __init__(self, home: Path) -> None:
        self._home, self._file = home, home / "bench.json"

    def __call__(self, words: str) -> list[Rows]:
        """For each piece of work, the measured rows by implementation."""
        python = build(PEERS, self._home)
        command = [str(python), "-m", "conformance", "bench", *words.split(), "--json", str(self._file)]
        subprocess.run(command, env=activated(python), check=True, stdout=sys.stderr)
        works: dict[object, Rows] = {}
        for row in json.loads(self._file.read_text())["results"]:
            if row["total"]:
                key = tuple(row[name] for name in ("tokens", "vocab", "dtype", "world_size", "computes"))
                works.setdefault(key, {})[row["implementation"]] = row | {"ms": row["total"]["median"]}
        return list(works.values())


def in_turn(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each call's milliseconds in each round, after one to warm up. Freeing its result is not counted."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            began = time.perf_counter()
            result = call()
            times[name].append(1e3 * (time.perf_counter() - began))
            del result
    return {name: each[1:] for name, each in times.items()}


def ratio(times: dict[str, list[float]], one: str, other: str) -> str:
    """The median and quartiles over the rounds, in each of which the two met the same load."""
    low, median, high = statistics.quantiles(map(operator.truediv, times[one], times[other]), method="inclusive")
    own = statistics.median(times[one])
    return f"{one}: {own:.3g} ms, {median:.2f} x ({low:.2f} to {high:.2f}) the time of {other}"


def step(loss: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> Callable[[], object]:
    """Forward and backward of a mean."""
    trained = [each for each in inputs if each.requires_grad]
    return lambda: torch.autograd.grad(loss(*inputs, reduction="mean", **options), trained)


def linear_inputs(classes: int) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden, weight = torch.randn(2048, 768), torch.randn(classes, 768) / 768**0.5
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (2048,))


def against_the_fastest(ours: dict[str, Any], peers: list[dict[str, Any]]) -> str:
    best = min(peers, key=lambda row: row["ms"])
    return f"{best['ms'] / ours['ms']:.2f} x `{best['implementation']}`"


def large(bench: Bench) -> None:
    for rows in bench("--tokens 1024 --vocab 32768"):
        ours = rows.pop("impls-vocab")
        print(
            f"| {ours['dtype']} | {ours['world_size']} | {ours['ms']:.1f} ms "
            f"| {rows['F.cross_entropy']['ms'] / ours['ms']:.1f} x "
            f"| {against_the_fastest(ours, list(rows.values()))} | {ours['ms'] / ours['limit']['median']:.2f} "
            f"| {ours['extra_bytes'] / ours['input_bytes']:.2%} |"
        )


def distillation(bench: Bench) -> None:
    for rows in bench("impls-distillation --tokens 1024 --vocab 32768 --repeats 3"):
        ours = rows.pop("impls-distillation")
        print(
            f"| {ours['dtype']} | {ours['world_size']} | {ours['ms']:.0f} ms "
            f"| {rows['F.kl_div']['ms'] / ours['ms']:.1f} x "
            f"| {against_the_fastest(ours, list(rows.values()))} | {ours['extra_bytes'] / ours['input_bytes']:.2%} |"
        )


def entropy(bench: Bench) -> None:
    for rows in bench("impls-log-probs --tokens 1024 --vocab 32768 --repeats 3"):
        ours = rows.pop("impls-log-probs")
        against = against_the_fastest(ours, list(rows.values())) if rows else "no peer is right"
        print(f"log-probs and entropy, {ours['dtype']}, {ours['world_size']} rank(s): {ours['ms']:.0f} ms, {against}")


def small(bench: Bench) -> None:
    (rows,) = bench("--tokens 221 --vocab 44 --dtypes fp32 --world-sizes 4 --repeats 300")
    ours = rows.pop("impls-vocab")
    # These split the tokens, not the classes.
    sharded = [row for name, row in rows.items() if not name.startswith(("F.", "deepspeed-sequence"))]
    print(f"small: {ours['ms']:.2f} ms, {against_the_fastest(ours, sharded)}")


def overhead(bench: Bench) -> None:
    torch.set_num_threads(1)
    inputs = torch.randn(221, 44, requires_grad=True), torch.randint(44, (221,))
    calls = {
        "impls": step(impls.vocab_parallel_cross_entropy, *inputs),
        "F.cross_entropy": step(F.cross_entropy, *inputs),
    }
    print(ratio(in_turn(calls, 5000), "impls", "F.cross_entropy"))


def products(bench: Bench) -> None:
    torch.set_num_threads(1)
    hidden, weight, target = linear_inputs(50257)
    prompts = target.masked_fill(torch.arange(len(target)) % 512 < 384, -100)
    logits, to_hidden, to_weight = (
        torch.zeros(len(hidden), len(weight)),
        torch.zeros_like(hidden),
        torch.zeros_like(weight),
    )

    @torch.no_grad()
    def bare() -> None:  # whole, and into memory that is already mapped
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=to_hidden)
        torch.mm(logits.T, hidden, out=to_weight)

    calls = {
        "three bare products": bare,
        "the mean": step(impls.linear_cross_entropy, hidden, weight, target),
        "3/4 ignored": step(impls.linear_cross_entropy, hidden, weight, prompts),
    }
    times = in_turn(calls, 7)
    print(ratio(times, "the mean", "three bare products"))
    print(ratio(times, "3/4 ignored", "the mean"))


def _trade(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    for classes, chunk_size in ((25128, 512), (1024, 64), (128, 16)):
        arguments = impls.linear_cross_entropy, *linear_inputs(classes)
        options = {"group": dist.group.WORLD, "chunk_size": chunk_size}
        calls = {"three products": step(*arguments, **options), "four": step(*arguments, **options, recompute=True)}
        times = in_turn(calls, 7)
        if rank == 0:
            print(f"{classes} classes a rank, chunks of {chunk_size}: {ratio(times, 'three products', 'four')}")


def trade(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_trade, (folder,), 2)


def linear(bench: Bench) -> None:
    (rows,) = bench(
        "impls-linear impls-ppo --tokens 2048 --vocab 50257 --dtypes fp32 --world-sizes 1 --repeats 3 --threads 2"
    )
    ours = rows["impls-ppo"]
    print(f"log-probs and entropy: {ours['ms']:.0f} ms, {against_the_fastest(ours, [rows['verl']])}")
    torchs = [row for name, row in rows.items() if name.startswith("F.")]
    print(f"mean loss: {rows['impls-linear']['ms']:.0f} ms, {against_the_fastest(rows['impls-linear'], torchs)}")


def memory(bench: Bench) -> None:
    flags = "--no-peers --width 64 --vocab 65536 --dtypes fp32 --world-sizes 1 --repeats 1 --threads 2"
    for rows in bench(f"impls-linear impls-ppo impls-linear-distillation --tokens 2048,16384 {flags}"):
        for name, row in rows.items():
            share = row["extra_bytes"] / (4 * row["tokens"] * row["vocab"])
            print(
                f"{name}, {row['tokens']} tokens: {row['extra_bytes'] / 2**20:.0f} MiB extra, {share:.1%} of the logits"
            )


def scaling(bench: Bench) -> None:
    for axis, sizes in (("tokens", "400,4000 --vocab 26000"), ("vocabulary", "400 --vocab 26000,260000")):
        works = bench(f"--no-peers --tokens {sizes} --dtypes bf16 --world-sizes 1 --repeats 21")
        less, more = (rows["impls-vocab"]["ms"] for rows in works)
        print(f"10 x the {axis}: {more / less:.1f} x the time")


def _join(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=4, rank=rank)
    dist.barrier()


def suite(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        torch.multiprocessing.spawn(_join, (folder,), 4)
        start = time.perf_counter() - began
    began = time.perf_counter()
    words = ["-m", "conformance", "check", "impls-vocab", "--level=quick", "--world-sizes=4"]
    subprocess.run([sys.executable, *words], check=True, stdout=sys.stderr)
    whole = time.perf_counter() - began
    conformance.check("impls-vocab", level="quick", world_sizes=4, k="classic")
    began = time.perf_counter()
    cases = len(conformance.check("impls-vocab", level="quick", world_sizes=4).runs)
    each = (time.perf_counter() - began) / cases
    print(f"spawning 4 ranks: {start:.1f} s; a case: {1e3 * each:.0f} ms, 1/{start / each:.0f} of that")
    print(f"the whole run: {whole:.1f} s, {whole / start:.1f} times as long as spawning them")


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (large, distillation, entropy, small, overhead, products, trade, linear, memory, scaling, suite)
    }
    parser = argparse.ArgumentParser(prog="python -m libraries.targets", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--home", type=Path, default=ROOT / ".libraries", help="for the environments")
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](Bench(arguments.home))
