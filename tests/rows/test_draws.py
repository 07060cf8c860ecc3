"""A short draw of programs for the row kernels, against NumPy and TVM's LLVM build. The sweep runs a long one."""

from pathlib import Path

import pytest
from support import drawn_rows, simulated_gpu


def test_te_programs():
    assert sum(map(drawn_rows.check_te, range(12))) >= 6  # the others have no row kernel


def test_a_cluster_exchanges_the_sums_of_rows_with_two_threads():
    """NVRTC 13.2 can give the odd threads a misaligned address here."""
    assert drawn_rows.check_te(3826)


@pytest.mark.parametrize("seed", range(4))
def test_scatter(seed):
    drawn_rows.check_scatter(seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "first", "count"),
    [
        ("rows", 0, 150),
        ("relax-rows", 0, 60),
        ("relax-rows", 2517, 1),
        ("relax-rows", 6016, 1),
        ("relax-rows", 20526, 1),
        ("rows", 9896, 1),
        ("sort", 0, 20),
        ("sort", 8288, 1),
        ("scatter", 0, 30),
    ],
)
def test_a_longer_draw(kind, first, count):
    """Seed 2517 narrows a folded constant to float8, and 9896 stores a negative constant as int16.

    Seed 20526 scans a tensor with three symbolic sizes.

    Seed 6016 divides an index by a symbolic size, on which TVM's test for a reshape fails.

    Seed 8288 sorts a range of lengths that is too short to need its second kernel.
    """
    sweep = Path(__file__).parents[2] / "sweeps" / "differential.py"
    done = simulated_gpu.run_command(None, "simulate", sweep, count, first, kind)
    assert (done.returncode, done.stdout) == (0, f"0 of {count} cases failed.\n"), done.stderr
