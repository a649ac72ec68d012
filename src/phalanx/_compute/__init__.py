"""The primitives that rules, attacks and statistics are written in, once for each device."""

import functools
import os

from phalanx._compute.base import Backend


def select(device: object = None) -> Backend:
    """The back end for a device; None is the host."""
    name = "cpu" if device is None else str(device)
    return _backend(name, name == "cpu" and os.environ.get("PHALANX_CPU_BACKEND") != "torch")


@functools.cache
def _backend(device: str, compiled: bool) -> Backend:
    if compiled:
        from phalanx._compute.cpu import CpuBackend

        return CpuBackend()
    from phalanx._compute.device import TorchBackend

    return TorchBackend(device)
