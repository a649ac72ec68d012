"""Whether a round's updates are LoRA adapters, to be merged by their products."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from phalanx._updates.lora.modules import Adapters
from phalanx._updates.lora.products import MAX_RANK, is_adapter
from phalanx.errors import PhalanxError, unknown, warn
from phalanx.rules._chain import Chain


def check_options(mode: object, rank: object, alpha: object = None) -> None:
    if mode not in ("products", "factors"):
        raise unknown("way to merge adapters", mode, ("products", "factors"))
    if rank is not None and not (type(rank) is int and 1 <= rank <= MAX_RANK):
        raise PhalanxError(f"rank must be a whole number from 1 to {MAX_RANK:,}, not {rank!r}.")
    if alpha is not None and not (isinstance(alpha, int | float) and 0 < alpha < 1e30):
        raise PhalanxError(f"lora_alpha must be a number above 0, not {alpha!r}.")
    if mode == "factors" and (rank or alpha):
        raise PhalanxError("rank and lora_alpha are for adapters='products'.")


def chosen(
    updates: Iterable[Any], base: Any, defence: Chain, f: int | None, state: Any, rank: int | None
) -> Adapters | None:
    """By the base, or else by most of the updates that can be read."""
    trees = [tree for tree in updates if not isinstance(tree, Exception)]
    if not (is_adapter(base) or 2 * sum(map(is_adapter, trees)) > len(trees)):
        if rank is not None:
            raise PhalanxError("rank is for LoRA adapters, but these have no lora_A and lora_B.")
        return None
    remembers = isinstance(state, Mapping) and any(map(len, state.get("stages", {}).values()))
    if "model" in defence._needs or (remembers and "products" not in state):
        why = (
            f"{defence} runs the model" if "model" in defence._needs else "the state is of factors"
        )
        warn(f"LoRA's A and B are merged apart, which is not their products' merge, since {why}.")
        return None
    minority = 0 if defence.rule.promise == "none" else (len(trees) - 1) // 2
    return Adapters(rank=rank, doubted=minority if f is None else f)


def scaled(given: Adapters, alpha: float | None) -> Adapters:
    return given if alpha is None else replace(given, scale=lambda module, rank: alpha / rank)
