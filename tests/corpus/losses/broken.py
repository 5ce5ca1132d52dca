"""Losses whose ranks break: each is right, but for what it does first on rank 1 in fp32."""

import ctypes
import os
import resource
import signal
import sys
import time

import torch
import torch.distributed as dist

import conformance
from tests.corpus.losses.gathered import gathered


def breaking(action, **declaration):
    def loss(logits, target, shard):
        if shard.rank == 1 and logits.dtype == torch.float32:
            action()
        return gathered(logits, target, shard)

    return conformance.adapter("vocab", name=action.__name__.strip("_"), **declaration)(loss)


@breaking
def raises():
    raise KeyError("the first cause")


@breaking
def exits_quietly():
    os._exit(0)


@breaking
def calls_sys_exit():
    sys.exit(0)


@breaking
def segfaults():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@breaking
def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


@breaking
def dies_and_leaves_a_child():
    if os.fork() == 0:
        time.sleep(600)
    os._exit(3)


@breaking
def runs_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


@breaking
def hangs_and_ignores_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if "PID_FILE" in os.environ:
        with open(os.environ["PID_FILE"], "w") as file:
            file.write(f"{os.getpid()} {os.getppid()}\n")
    time.sleep(600)


@breaking
def floods_and_dies():
    for _ in range(2000):
        print("x" * 10_000)
    print("last words", flush=True)
    os._exit(1)


@breaking
def floods_forever():
    while True:
        print("x" * 10_000)


@breaking
def destroys_the_group():
    dist.destroy_process_group()


@breaking
def changes_the_default_dtype():
    torch.set_default_dtype(torch.float64)


@breaking
def turns_grad_mode_off():
    torch.set_grad_enabled(False)


@breaking
def reseeds():
    torch.manual_seed(7)


@breaking
def prints_a_lot():
    print("x" * 20_000_000)


@breaking
def compiles_slowly(done=[]):  # noqa: B006
    time.sleep(0 if done else 2)
    done.append(True)


def _fail_on_rank_1(shard):
    if shard.rank == 1:
        raise OSError("no licence server")
    dist.barrier(shard.group)


setup_fails = conformance.adapter("vocab", name="setup_fails", setup=_fail_on_rank_1)(gathered)
