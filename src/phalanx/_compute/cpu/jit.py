"""Compiling kernels: once, cached on disk where that is possible, and announced."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import numba
from numba.core import caching, event
from numba.core.runtime import rtsys


def kernel(function: Callable[..., Any]) -> Any:
    """Compile without the GIL, and without fast-math: NaN and the order of sums both matter."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # No folder for a cache can be written.
        compiled._cache = _QuickCache(function)
    return compiled


class _QuickCache(caching.FunctionCache):  # type: ignore[misc]
    """numba's own cache first loads all that it could compile, which takes half a second. Machine
    code that is compiled already needs only its runtime."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


@kernel
def keep_alive(*arrays: Any) -> None:
    """numba frees an array after its last use, and a pointer into it does not count as one."""


class _Announcer(event.Listener):  # type: ignore[misc]
    """Says once that kernels are being compiled, so that the wait is explained."""

    announced = False

    def on_start(self, started: Any) -> None:
        function = started.data["dispatcher"].py_func
        if not self.announced and (function.__module__ or "").startswith("phalanx."):
            self.announced = True
            logging.getLogger("phalanx").warning(
                "Compiling kernels for this CPU. It takes a few seconds, and the result is cached."
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
