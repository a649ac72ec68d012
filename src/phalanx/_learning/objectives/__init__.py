"""What training minimises, and how a model is judged."""

from phalanx._learning.objectives.base import Objective
from phalanx._learning.objectives.classification import Classification
from phalanx._learning.objectives.language_model import LanguageModel
from phalanx._learning.objectives.regression import Regression

__all__ = ["Classification", "LanguageModel", "Objective", "Regression"]
