"""Choosing and importing the back end that runs the kernels: Triton, C ("native"), or plain torch ops."""

import functools
import importlib.util

import torch

from impls.kernels import (
    native_backend,
    native_pairs,
    native_sparse,
    torch_backend,
    torch_candidates,
    torch_pairs,
    torch_sparse,
    torch_top_k,
)
from impls.kernels.candidate_interface import CandidateBackend
from impls.kernels.interface import Backend
from impls.kernels.pair_interface import PairBackend
from impls.kernels.sparse_interface import SparseBackend
from impls.kernels.top_k_interface import TopKBackend

HAS_TRITON = importlib.util.find_spec("triton") is not None
HAS_NATIVE = native_backend.library() is not None


def choose(name: str, device: torch.device) -> str:
    """Resolve ``name``, which may be "auto", to a back end's name. Raise if it cannot run on ``device``."""
    kind = device.type
    if name == "auto":
        return "native" if kind == "cpu" and HAS_NATIVE else "triton" if kind == "cuda" and HAS_TRITON else "torch"
    if name == "native" and kind != "cpu":
        raise ValueError(f"backend='native' runs on CPUs, but the input is on {device}")
    if name == "native" and not HAS_NATIVE:
        raise ValueError("backend='native' was not built: install the package again where there is a C compiler")
    if name == "triton" and not HAS_TRITON:
        raise ValueError("backend='triton' needs Triton: pip install triton")
    return name


@functools.cache
def load(name: str, device: torch.device) -> Backend:
    """Import and return the back end's module of cross-entropy kernels."""
    name = choose(name, device)
    if name != "triton":
        return native_backend if name == "native" else torch_backend
    from impls.kernels import triton_backend

    if device.type == "cpu" and not triton_backend.INTERPRETED:
        raise ValueError(
            "backend='triton' takes CPU tensors only in Triton's interpreter: "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    return triton_backend


def load_pairs(name: str, device: torch.device) -> PairBackend:
    """Return the back end's module of kernels for a student and a dense teacher."""
    backend = load(name, device)
    if backend is native_backend or backend is torch_backend:
        return native_pairs if backend is native_backend else torch_pairs
    from impls.kernels import triton_pairs

    return triton_pairs


def load_sparse(name: str, device: torch.device) -> SparseBackend:
    """Return the back end's module of kernels that compute only k of a linear head's logits for each token."""
    backend = load(name, device)
    if backend is native_backend or backend is torch_backend:
        return native_sparse if backend is native_backend else torch_sparse
    from impls.kernels import triton_sparse

    return triton_sparse


def load_candidates(name: str, device: torch.device) -> CandidateBackend:
    """Return the back end's kernels for a softmax over k classes per token. The native back end uses torch ops."""
    if load(name, device) in (native_backend, torch_backend):
        return torch_candidates
    from impls.kernels import triton_candidates

    return triton_candidates


def load_top_k(name: str, device: torch.device) -> TopKBackend:
    """Return the back end's module of kernels for a teacher's top k. The native back end uses torch ops here."""
    if load(name, device) in (native_backend, torch_backend):
        return torch_top_k
    from impls.kernels import triton_top_k

    return triton_top_k
