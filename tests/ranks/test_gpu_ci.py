"""Sharing GPUs, on pretended device lists."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import conformance
from conformance.adapters import ours
from conformance.core.settings import Settings
from conformance.plugin import pool_of
from conformance.ranks.processes import leases, placement
from conformance.ranks.processes.local import LocalHost

GPUS = ["0", "1", "2", "3"]


def test_no_two_groups_share_a_gpu_and_all_get_their_turn(tmp_path):
    owners, guard = {}, threading.Lock()

    def worker(seed):
        rng = random.Random(seed)
        for _ in range(8):
            count = rng.randint(1, 4)
            lease = leases.Lease(GPUS, count, tmp_path, longest_wait=60)
            with guard:
                assert len(lease.indices) == count
                assert owners.keys().isdisjoint(lease.indices)
                owners.update(dict.fromkeys(lease.indices, seed))
            time.sleep(0.002)
            with guard:
                for index in lease.indices:
                    del owners[index]
            lease.release()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(worker, range(6)))


def test_a_large_request_is_not_overtaken_and_no_wait_is_endless(tmp_path):
    small = leases.Lease(GPUS, 1, tmp_path)
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(leases.Lease, GPUS, 4, tmp_path, 60)
        with pytest.raises(conformance.UsageError, match="waited"):  # noqa: PT012
            for _ in range(1000):  # until the large one has reached the turnstile
                leases.Lease(GPUS, 1, tmp_path, longest_wait=0.1).release()
                time.sleep(0.01)
        small.release()
        assert large.result().indices == [0, 1, 2, 3]


def test_gpus_are_known_by_their_names_on_the_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, 3")
    first = leases.Lease(leases.visible_gpus(2), 1, tmp_path)
    assert (first.indices, leases.Lease(GPUS, 3, tmp_path).indices) == ([0], [0, 1, 3])


def test_the_cases_of_one_pool_are_one_unit_of_work():
    ids = ["a-vocab-w4-fp32-flat", "a-vocab-w2of4s-bf16-classic", "a-vocab-w2-fp32-flat", "a-w4-vocab-w4-fp32-flat"]
    assert [pool_of(f"suite.py::test_conforms[{each}]") for each in ids] == ["a on 4", "a on 4", "a on 2", "a-w4 on 4"]
    assert pool_of("test_mine.py::test_it") == "test_mine.py::test_it"


@pytest.mark.parametrize("flags", [["--require-gpus=3"], ["--device=cuda"]])
def test_missing_hardware_exits_2(command, monkeypatch, flags):
    monkeypatch.setattr(placement, "gpu_count", lambda: 2 if "require" in flags[0] else 0)
    code, output = command("check", *flags)
    assert (code, "GPU(s) are required" in output) == (2, True)


@pytest.mark.parametrize("backend", ["gloo", "auto"])
def test_few_gpus_are_shared_over_gloo(monkeypatch, backend):
    monkeypatch.setattr(placement, "gpu_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert placement.place(4, ours.vocab.devices, Settings(backend=backend, device="cuda")) == placement.Placement(
        "gloo", 4, 2
    )


def test_the_runner_computes_only_on_a_gpu_that_it_has_leased(monkeypatch, tmp_path):
    monkeypatch.setattr(placement, "gpu_count", lambda: 2)
    monkeypatch.setattr(leases.tempfile, "gettempdir", lambda: tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    someone_elses = leases.Lease(["0"], 1)
    with LocalHost(Settings()).gpu(None) as device:
        assert device == "cuda:1"
    someone_elses.release()
