import pytest
from support.runners import no_records, workers_cache_bytecode  # noqa: F401


@pytest.fixture(autouse=True)
def _isolated(no_records):  # noqa: F811
    """No test sees another's records."""
