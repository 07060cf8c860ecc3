"""The kernels for repacked weights."""

import pytest
from support import drawn_weights


@pytest.mark.parametrize("seed", range(len(drawn_weights.FORMATS) * len(drawn_weights.KERNELS)))
def test_drawn(seed):
    drawn_weights.check_weights(seed)
