"""Run a function on every rank of a gloo group, on ranks that last from test to test."""

import datetime
import multiprocessing
import os
import tempfile
import traceback

import cloudpickle
import torch
import torch.distributed as dist


class Ranks:
    def __init__(self, world):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "impls"])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, world, self._folder.name, theirs), daemon=True)
            process.start()
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def alive(self):
        return bool(self._processes)

    def run(self, function):
        """``function(rank)`` on each; their results. An exception or a hang on any fails the test."""
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps(function))
        results = []
        try:
            for rank, pipe in enumerate(self._pipes):
                assert pipe.poll(120), f"rank {rank} hangs"
                error, result = cloudpickle.loads(pipe.recv_bytes())
                assert error is None, f"rank {rank}:\n{error}"
                results.append(result)
        except BaseException:
            self.close()
            raise
        return results

    def close(self):
        while self._processes:
            self._processes.pop().kill()
        self._folder.cleanup()


def _serve(rank, world, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # or gloo's threads preempt their rank, and then spin
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world, rank)
    while True:
        function = cloudpickle.loads(pipe.recv_bytes())
        try:
            answer = None, function(rank)
        except BaseException:
            answer = traceback.format_exc(), None
        pipe.send_bytes(cloudpickle.dumps(answer))
