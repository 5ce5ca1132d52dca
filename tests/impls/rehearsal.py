"""What only a GPU run would reach, reached on CPUs: the branches of ``impls``, and Triton's compiler."""

import contextlib
import functools
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

import conformance
from conformance.adapters import ours
from impls._core import products
from impls.kernels import backends, torch_backend, torch_candidates, torch_pairs, torch_sparse, torch_top_k

NAMES = list(ours.LOSSES)


def _addmm(accumulator, a, b, out_dtype, *, beta=1, alpha=1, out):
    """As on CUDA, with its refusals: products of 16-bit factors are exact, and are summed in fp32."""
    assert a.dtype == b.dtype
    assert a.dtype in (torch.bfloat16, torch.float16)
    assert out.dtype == out_dtype == torch.float32
    assert out.shape == accumulator.shape == (len(a), b.shape[1])
    with uncounted():
        return torch.addmm(accumulator, a.float(), b.float(), beta=beta, alpha=alpha, out=out)


@contextlib.contextmanager
def as_if_on_a_gpu(shard=None):
    """No tensor admits to being on a CPU, and ``mm`` and ``addmm`` take ``out_dtype``."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("addmm.dtype_out", _addmm, "CPU")
        library.impl("mm.dtype_out", lambda a, b, dtype, *, out: _addmm(out, a, b, dtype, beta=0, out=out), "CPU")
        with (
            mock.patch.object(torch.Tensor, "is_cpu", property(lambda tensor: False), create=True),
            mock.patch.object(products, "has_wide_products", lambda like, dtype: like.device.type == "cpu"),
        ):
            yield


@contextlib.contextmanager
def ends_in_a_device_assert(words=None):
    """On a CPU, ``torch._assert_async`` raises at once."""
    with (
        as_if_on_a_gpu(),
        mock.patch.object(torch, "_assert_async", wraps=torch._assert_async) as device_assert,
        pytest.raises(RuntimeError, match=words),
    ):
        yield
    condition, message = device_assert.call_args.args
    assert not condition
    assert len(message) < 255  # or CUDA would refuse it


class _AbsentGpu:
    """All that Triton asks of a driver before it loads a compiled kernel."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return f"sm{self.capability}"  # only a key for Triton's caches

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(capability):
    from triton.runtime import driver

    active = property(lambda config: _AbsentGpu(capability))
    with mock.patch.object(type(driver), "active", active, create=True):
        yield


def uncounted():
    """Marks for a profiler the work that a GPU would not do."""
    return torch.profiler.record_function("uncounted")


def allocations(recorded):
    """List in order the bytes that a profiler saw allocated, or as negative numbers freed, but for uncounted work."""
    events = recorded.profiler.kineto_results.events()
    skipped = [(each.start_ns(), each.end_ns()) for each in events if each.name() == "uncounted"]
    changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]")
    return [size for at, size in changes if not any(start <= at <= end for start, end in skipped)]


class _Both:
    """Triton's kernels for their launches, and then torch ops for the results."""

    def __init__(self, launching, computing):
        self.launching, self.computing = launching, computing

    def __getattr__(self, name):
        def call(*arguments):
            getattr(self.launching, name)(*arguments)
            with uncounted():
                return getattr(self.computing, name)(*arguments)

        return call


@contextlib.contextmanager
def recording_launches(capability=90, computes=True):
    """A list of the Triton back end's launches: the specialisation that Triton's own binder finds for each.

    Unless it ``computes``, the results are left unwritten, so that large inputs cost nothing. So device asserts
    are launched, but on a condition that holds.
    """
    import triton

    from impls.kernels import triton_backend, triton_candidates, triton_pairs, triton_sparse, triton_top_k

    launches, device_assert, holds = [], torch._assert_async, torch.tensor(True)

    def in_place_of_compiling(*, compile, **details):
        launches.append(compile["specialization_data"])
        return True

    def launch_an_assert(condition, message):
        device_assert(holds, message)

    def backend(launching, computing):
        return _Both(launching, computing) if computes else launching

    with (
        compiling_for(capability),
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", in_place_of_compiling),
        mock.patch.object(backends, "load", return_value=backend(triton_backend, torch_backend)),
        mock.patch.object(backends, "load_pairs", return_value=backend(triton_pairs, torch_pairs)),
        mock.patch.object(backends, "load_top_k", return_value=backend(triton_top_k, torch_top_k)),
        mock.patch.object(backends, "load_sparse", return_value=backend(triton_sparse, torch_sparse)),
        mock.patch.object(backends, "load_candidates", return_value=backend(triton_candidates, torch_candidates)),
        mock.patch.object(torch, "_assert_async", launch_an_assert),
    ):
        yield launches


def kernel_name(specialisation):
    return json.loads(specialisation)["name"].rpartition(".")[2]


@contextlib.contextmanager
def _recording_to_a_file(shard):
    with as_if_on_a_gpu(), recording_launches() as launches:
        yield
    with Path(os.environ["LAUNCHES_FOLDER"], str(os.getpid())).open("a") as file:
        file.writelines(f"{launch}\n" for launch in set(launches))


def _declare(name, label, backend, context):
    function, declaration = ours.LOSSES[name]
    declare = conformance.adapter(name=f"{name}-{label}", context=context, devices={"cpu"}, **declaration)
    return declare(functools.partial(function, backend=backend))


for _name in NAMES:
    globals()[_name] = _declare(_name, "as-if-on-a-gpu", "auto", as_if_on_a_gpu)
    globals()[f"{_name}_recorded"] = _declare(_name, "recorded", "triton", _recording_to_a_file)
