"""One copy of a model, with its weights in one flat vector."""

import contextlib
import copy
import inspect
import itertools
import threading
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from phalanx._core import seeds
from phalanx._core.component import resolve
from phalanx.errors import PhalanxError
from phalanx.models import Inputs, Model

_GENERATOR_LOCK = threading.RLock()


@contextlib.contextmanager
def seeded(seed: int, *keys: object, device: torch.device | None = None) -> Iterator[None]:
    """Modules draw from torch's global generator: lend it to them, and put it back as it was."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _GENERATOR_LOCK, torch.random.fork_rng(gpus):
        number = seeds.derive(seed, *keys, bits=63)
        torch.default_generator.manual_seed(number)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index or 0].manual_seed(number)
        yield


def resolve_model(given: Any, kind: str) -> Any:
    """A `Model`, or the user's module or factory as it is."""
    if given is None:
        given = "textcnn" if kind == "text" else "mlp"
    named = isinstance(given, Model) or (isinstance(given, type) and issubclass(given, Model))
    if callable(given) and not named:
        return given
    model = resolve(Model, given)
    if kind not in model._reads:
        raise PhalanxError(
            f"The model {model.name} reads {' or '.join(model._reads)} data, but this is {kind}. "
            f"Use {'textcnn' if kind == 'text' else 'mlp'}."
        )
    return model


def build_module(model: Any, inputs: Inputs) -> nn.Module:
    if isinstance(model, nn.Module):
        return copy.deepcopy(model)
    if isinstance(model, Model):
        module = model.build(inputs)
    else:
        parameters = inspect.signature(model).parameters.values()
        needed = [p for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
        if len(needed) > 2:
            raise PhalanxError(
                "A model factory takes no argument, one (a phalanx.models.Inputs) or two (a row's "
                f"shape and the number of classes), not {', '.join(p.name for p in needed)}."
            )
        arguments = [(), (inputs,), (inputs.shape, inputs.classes)][len(needed)]
        try:
            module = model(*arguments)
        except TypeError as error:
            raise PhalanxError(
                f"The model factory failed on the arguments {arguments}: {error}. To choose its "
                "arguments, wrap it, as in lambda shape, classes: Net(shape[0], classes)."
            ) from error
    if not isinstance(module, nn.Module):
        raise PhalanxError(f"The model must be a torch.nn.Module, not {type(module).__name__}.")
    return copy.deepcopy(module)  # A factory may hand out the same module every time.


class Network:
    """`flat` holds the trainable parameters, then the float buffers; the module's tensors are views
    of it. Tied parameters appear once. Frozen parameters stay in the module."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module.float().to(device)
        saved = module.state_dict().keys()
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        buffers = {name: b for name, b in module.named_buffers() if name in saved}
        floats = trained | {name: b for name, b in buffers.items() if b.is_floating_point()}
        if not trained:
            raise PhalanxError("The model has no trainable parameters.")
        self.counters = {name: b for name, b in buffers.items() if name not in floats}
        self.shapes = {name: tensor.shape for name, tensor in floats.items()}
        ends = list(itertools.accumulate(tensor.numel() for tensor in floats.values()))
        self.spans = dict(zip(floats, map(slice, [0, *ends], ends), strict=False))
        self.trained, self.size = list(trained), ends[len(trained) - 1]
        self.total = sum(p.numel() for p in module.parameters())
        self.flat = torch.cat([tensor.detach().reshape(-1) for tensor in floats.values()])
        for tensor, view in zip(floats.values(), self.views(self.flat).values(), strict=True):
            tensor.data = view
            tensor.requires_grad_(False)
        self._skeletons: dict[tuple[int, bool], nn.Module] = {}

    def views(self, vectors: Tensor) -> dict[str, Tensor]:
        """Named views of one vector or of rows of them, for as far as they reach."""
        return {
            name: vectors[..., span].view(*vectors.shape[:-1], *self.shapes[name])
            for name, span in self.spans.items()
            if span.stop <= vectors.shape[-1]
        }

    def call(self, tensors: dict[str, Tensor], x: Tensor, training: bool) -> Tensor:
        """The logits, with some of the module's tensors replaced. Threads may call it at once."""
        key = threading.get_ident(), training
        if key not in self._skeletons:
            shared = itertools.chain(self.module.parameters(), self.module.buffers())
            skeleton = copy.deepcopy(self.module, {id(tensor): tensor for tensor in shared})
            self._skeletons[key] = skeleton.train(training)
        module = self._skeletons[key]
        # On CUDA, a recurrent layer that is called plainly moves its weights out of `flat`.
        logits = torch.func.functional_call(module, tensors or self.views(self.flat), (x,))
        return cast(Tensor, getattr(logits, "logits", logits))

    def keep_variances_positive(self) -> None:
        for name, span in self.spans.items():
            if name.endswith("running_var"):
                self.flat[span].clamp_(min=0)

    def export(self) -> nn.Module:
        """An ordinary module with the current weights."""
        module = copy.deepcopy(self.module)
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            tensor.data = tensor.data.clone()
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name in self.spans)
        return module.eval()
