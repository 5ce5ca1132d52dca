"""The global state that a loss must leave as it found it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Switch(NamedTuple):
    """A global setting of torch: how to read and write it, and in ``positions`` the values that the suite gives it."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    positions: tuple[Any, ...] = (False, True)

    def get(self) -> Any:
        try:
            return self.read()
        except RuntimeError:  # torch has two interfaces to the precision of fp32, and the other one disagrees
            return None

    def put(self, position: Any) -> None:
        """Set the setting to this value, unless it already has it."""
        if self.get() != position:
            self.write(position)


def attribute(owner: object, name: str, positions: tuple[Any, ...] = (False, True)) -> Switch:
    return Switch(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name), positions)


_MATMUL = torch.backends.cuda.matmul

SWITCHES = {
    "the precision of fp32 products": Switch(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, ("highest", "high", "medium")
    ),
    "reduced precision in bf16 products": attribute(_MATMUL, "allow_bf16_reduced_precision_reduction"),
    "reduced precision in fp16 products": attribute(_MATMUL, "allow_fp16_reduced_precision_reduction"),
    "the flushing of subnormals": Switch(lambda: torch.tensor(1e-40).mul(1).item() == 0, torch.set_flush_denormal),
    # These two change what a correct loss may do, so they stay off.
    "anomaly detection": Switch(torch.is_anomaly_enabled, torch.set_anomaly_enabled, (False,)),
    "deterministic algorithms": Switch(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, (False,)
    ),
}
POSITIONS = max(len(switch.positions) for switch in SWITCHES.values())


@contextlib.contextmanager
def switched(position: int) -> Iterator[list[str]]:
    """Run the block with each setting at its test value of index ``position``, then restore the settings.

    Yields a list that, once the block has ended, names the settings which the block changed.
    """
    before, moved = {name: switch.get() for name, switch in SWITCHES.items()}, list[str]()
    try:
        for switch in SWITCHES.values():
            switch.put(switch.positions[position % len(switch.positions)])
        given = {name: switch.get() for name, switch in SWITCHES.items()}
        yield moved
        moved += [name for name, switch in SWITCHES.items() if switch.get() != given[name]]
    finally:
        for name, switch in SWITCHES.items():
            switch.put(switch.positions[0] if before[name] is None else before[name])


def read(group: dist.ProcessGroup, device: torch.device) -> dict[str, object]:
    """Return a snapshot of the global state, keyed by the names that messages use."""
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
    """Describe how two snapshots from ``read`` differ, as a phrase that follows "rank N"; None if they are equal."""
    changed = [name for name in before if before[name] != after[name]]
    if "the process group" in changed:
        return "destroyed the process group"
    return f"left global state changed: {', '.join(changed)}" if changed else None
