import numpy as np
import pytest

import phalanx


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(np=np, phalanx=phalanx)
