"""The global state that a loss must leave as it found it."""

import torch
import torch.distributed as dist


def read(group: dist.ProcessGroup, device: torch.device) -> dict[str, object]:
    try:
        backends: object = dist.get_backend(group), dist.get_backend()
    except (ValueError, RuntimeError):
        backends = None
    state = {
        "the process group": backends,
        "the default dtype": torch.get_default_dtype(),
        "the default device": torch.get_default_device(),
        "grad mode": torch.is_grad_enabled(),
        "autocast": torch.is_autocast_enabled(device.type),
        "the RNG": torch.get_rng_state().numpy().tobytes(),
    }
    if device.type == "cuda":
        state["the CUDA RNG"] = torch.cuda.get_rng_state(device).numpy().tobytes()
    return state


def change(before: dict[str, object], after: dict[str, object]) -> str | None:
    changed = [name for name in before if before[name] != after[name]]
    if "the process group" in changed:
        return "destroyed the process group"
    return f"left global state changed: {', '.join(changed)}" if changed else None
