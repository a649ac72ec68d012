"""The measures of a classifier. They are defined as scikit-learn defines them."""

import math

import numpy as np
from torch import Tensor

from phalanx._core.arrays import Floats, Indices

CLASS_METRICS = ("accuracy", "balanced_accuracy", "f1", "auc")
PERSONAL_ACCURACY = "personal_accuracy"
"""The mean accuracy of the honest clients' own models, which a run's evaluator adds."""
SCORES = (*CLASS_METRICS, PERSONAL_ACCURACY)
"""What the setting `metric` can name. Each runs from 0 to 1."""


def class_metrics(logits: Tensor, labels: Tensor) -> dict[str, float | None]:
    """Each of `CLASS_METRICS`. All but accuracy are plain means over the classes."""
    truth = labels.cpu().numpy()
    predicted = logits.argmax(1).cpu().numpy()
    held, given, right = (
        np.bincount(each, minlength=logits.shape[1])
        for each in (truth, predicted, truth[truth == predicted])
    )
    present = held > 0
    concerned = present | (given > 0)
    return {
        "accuracy": int(right.sum()) / len(truth),
        "balanced_accuracy": float(np.mean(right[present] / held[present])),
        "f1": float(np.mean(2 * right[concerned] / (held + given)[concerned])),
        "auc": _auc(logits, truth, np.flatnonzero(present)),
    }


def _auc(logits: Tensor, truth: Indices, classes: Indices) -> float | None:
    """The mean area under each class's ROC curve against the rest; None for a single class."""
    if len(classes) < 2:
        return None
    by_class = logits.detach().cpu().T.contiguous()  # Few classes would not fill a vector.
    scores = by_class.double().log_softmax(0).float().numpy()
    return float(np.mean([_area(scores[k], truth == k) for k in classes]))


def _area(scores: Floats, is_positive: Indices) -> float:
    """The chance that a positive row scores above a negative one. A tie counts half."""
    negatives = np.sort(scores[~is_positive])
    positives = np.sort(scores[is_positive])
    twice = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(twice.mean() / (2 * len(negatives)))


def guessing_error(metric: str, labels: Indices) -> float:
    """About the standard error of a metric on rows with these labels, for a model that guesses."""
    counts = np.unique(labels, return_counts=True)[1]
    if metric == "accuracy":
        share = counts.max() / len(labels)
        return math.sqrt(share * (1 - share) / len(labels))
    share = 1 / len(counts)
    variance = max(share * (1 - share), 1 / 12) if metric == "auc" else share * (1 - share)
    return math.sqrt(variance * (1 / counts).sum()) / len(counts)
