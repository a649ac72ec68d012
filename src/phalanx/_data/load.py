"""From what `--data` names to a `Data`."""

from pathlib import Path
from typing import Any

import numpy as np

from phalanx._data.dataset import Data, Split
from phalanx._data.idx import read_idx_folder
from phalanx.errors import PhalanxError

EMBEDDED = Path(__file__).with_name("embedded")


def load(source: Any = None, test_source: Any = None) -> Data:
    if isinstance(source, tuple):
        return Data("image", Split(*source), Split(*test_source), tuple("0123456789"))
    folder = EMBEDDED if source is None else Path(source)
    parts = read_idx_folder(folder) if folder.is_dir() else {}
    if len(parts) < 2:
        raise PhalanxError(f"{folder} is not a folder of training and test IDX files.")
    train, test = (
        Split(x[:, None], y.astype(np.int64)) for x, y in (parts["train"], parts["test"])
    )
    return Data("image", train, test, tuple(map(str, range(int(train.y.max()) + 1))))
