"""The model and the data: scikit-learn's 1,797 digits (Alpaydin and Kaynak)."""

import numpy as np
from flwr.app import Array, ArrayRecord
from sklearn.datasets import load_digits

Model = dict[str, np.ndarray]
TEST_ROWS = 300


def rows(part: int | None, parts: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """One client's rows, or the test rows for None."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    own = order[:TEST_ROWS] if part is None else order[TEST_ROWS:][part::parts]
    return x[own] / 16, y[own]


def new_model() -> Model:
    return {"weight": np.zeros((64, 10), np.float32), "bias": np.zeros(10, np.float32)}


def train(model: Model, x: np.ndarray, y: np.ndarray, steps: int = 50) -> Model:
    weight, bias = model["weight"].copy(), model["bias"].copy()
    for _ in range(steps):
        odds = np.exp((logits := x @ weight + bias) - logits.max(axis=1, keepdims=True))
        errors = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[y]) / len(y)
        weight -= x.T @ errors
        bias -= errors.sum(axis=0)
    return {"weight": weight, "bias": bias}


def accuracy(model: Model, x: np.ndarray, y: np.ndarray) -> float:
    return float(((x @ model["weight"] + model["bias"]).argmax(axis=1) == y).mean())


def packed(model: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(values) for name, values in model.items()})


def unpacked(record: ArrayRecord) -> Model:
    return {name: array.numpy() for name, array in record.items()}
