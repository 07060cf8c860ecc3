"""Templates of families whose work is one GEMM, with other parts than a `Gemm` has."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from ...backend.chips import Chip
from ..core.arguments import ProblemT
from ..core.template import Template
from .problem import Gemm
from .template import GemmTemplate


class OnGemm(Template[ProblemT, Any]):
    """`kernel` answers for it. `config_type` derives from that kernel's, and only gives it a name of its own."""

    def __init__(self, config_type: type, kernel: GemmTemplate[Any]) -> None:
        self.config_type, self.kernel, self.slow_path = config_type, kernel, kernel.slow_path

    @abstractmethod
    def gemm(self, problem: ProblemT) -> Gemm:
        """A `Gemm` with the same limits, which takes as long."""

    def runs_on(self, chip: Chip) -> bool:
        return self.kernel.runs_on(chip)

    def objections(self, problem: ProblemT, config: Any, chip: Chip) -> Iterator[str]:
        return self.kernel.objections(self.gemm(problem), config, chip)

    def candidates(self, problem: ProblemT, chip: Chip) -> Iterator[Any]:
        configs = self.kernel.candidates(self.gemm(problem), chip)
        return (self.config_type(**dataclasses.asdict(config)) for config in configs)

    def estimate(self, problem: ProblemT, config: Any, chip: Chip) -> float:
        return self.kernel.estimate(self.gemm(problem), config, chip)
