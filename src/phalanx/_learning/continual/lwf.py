"""Learning without forgetting."""

import numpy as np
from pydantic import NonNegativeFloat

from phalanx._learning.continual.base import Method, distilling
from phalanx._learning.hooks import Moment
from phalanx._learning.work import Work


class LwF(Method, name="lwf"):
    """Learning without forgetting: add `alpha` times the distillation loss from the model at the
    last task's end, over the classes seen by then, at temperature 2 (Li and Hoiem, 2016)."""

    alpha: NonNegativeFloat = 1.0

    def before_training(self, work: Work, now: Moment) -> Work:
        if not now.task:
            return work
        seen = np.unique(np.concatenate([task.classes for task in now.clients.tasks[: now.task]]))
        return distilling(work, now, seen, lambda _: (self.alpha, 1.0))
