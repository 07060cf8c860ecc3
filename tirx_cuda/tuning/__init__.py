"""Measuring configs, to improve on the choice that their estimates give."""

from typing import Any

from ..errors import InvalidArgumentError
from ..planning.database import RecordsError
from ..planning.records import export_records, import_records
from .custom import Template
from .results import Result, Trial
from .worker import TuningError

__all__ = [
    "RecordsError",
    "Result",
    "Template",
    "Trial",
    "TuningError",
    "design_space",
    "export_records",
    "import_records",
]


def design_space(configs: int = 32) -> Any:
    """MetaSchedule's `space=`. A template's function gets its best `configs` by estimate, and others TVM's."""
    from .meta_schedule import TemplateSpace  # TVM takes seconds to import MetaSchedule

    if type(configs) is not int or configs < 1:
        raise InvalidArgumentError(f"configs is {configs!r}, but it must be a positive integer.")
    return TemplateSpace(configs)
