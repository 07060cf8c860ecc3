"""Each part has its own clocks."""

import pytest

from tirx_cuda.backend.chips import PARTS, chip_for
from tirx_cuda.backend.rates import rates_of


@pytest.mark.parametrize(
    ("product", "boost", "under_load"),
    [
        ("NVIDIA H100 80GB HBM3", 1.98e9, 1.75e9),
        ("NVIDIA H100 PCIe", 1.755e9, 1.395e9),  # as Chips and Cheese measured them
        ("NVIDIA H100 PCIe MIG 3g.40gb", 1.755e9, 1.395e9),
        ("NVIDIA H800 PCIe", 1.755e9, 1.395e9),
    ],
)
def test_a_pcie_card_does_not_get_the_clocks_of_the_sxm_module(product, boost, under_load):
    rates = rates_of(chip_for("sm_90a", product))
    assert (rates["hertz"], rates["capped_hertz"]) == (pytest.approx(boost, rel=0.01), under_load)


@pytest.mark.parametrize("chip", PARTS.values(), ids=PARTS)
def test_the_boost_clock_agrees_with_the_published_peak(chip):
    """The operations of an SM in one cycle are a power of two. Hopper and Blackwell are rated below their boost."""
    boost = rates_of(chip)["hertz"]
    rated = chip.flops_per_second / chip.sms / chip.tensor_flops_per_cycle(boost)
    assert 0.995 < boost / rated < (1.16 if chip.has_wgmma or chip.has_tcgen05 else 1.015)
