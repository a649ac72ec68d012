"""The methods of continual learning, as users name them. `continual.py` carries them out."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from phalanx._core.component import Component


class Method(Component):
    _family = "continual method"


class FineTune(Method, name="finetune"):
    """Train on the current task alone."""


class EWC(Method, name="ewc"):
    """Elastic weight consolidation: add (`strength` / 2) Σ F (w - w°)², where w° is the model at
    the last task's end and F the diagonal Fisher information of the earlier tasks (Kirkpatrick et
    al., 2017). Each client computes F on at most `samples` rows, by default all."""

    strength: NonNegativeFloat = 200.0
    samples: PositiveInt | None = None


class LwF(Method, name="lwf"):
    """Learning without forgetting: add `alpha` times the distillation loss from the model at the
    last task's end, over the classes seen by then, at temperature 2 (Li and Hoiem, 2016)."""

    alpha: NonNegativeFloat = 1.0


class Replay(Method, name="replay"):
    """Each client keeps `size` past rows, equally many from each task, and fills half of every
    batch with them (Hsu et al., 2018)."""

    size: PositiveInt = 200


class CFeD(Method, name="cfed"):
    """From the second task, a share `review` of each cohort only distils the last task's model on
    unlabelled surrogate data, with the loss times `weight` (Ma et al., 2022).

    With `server`, the server then distils the clients that its rule trusted, and the last global
    model, for one pass of Adam at `server_lr` over surrogate data of its own.
    """

    review: float = Field(default=0.4, gt=0, lt=1)
    weight: PositiveFloat = 0.1
    server: bool = False
    server_lr: PositiveFloat = 0.001
