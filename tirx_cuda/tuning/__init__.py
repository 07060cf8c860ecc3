"""Choosing configs: the cost model, and the search and records that improve on it."""

from .custom import Template
from .database import RecordsError
from .records import export_records, import_records
from .results import Result, Trial
from .worker import TuningError

__all__ = ["RecordsError", "Result", "Template", "Trial", "TuningError", "export_records", "import_records"]
