"""The page on debugging shows what the simulator does."""

import re
import runpy
from pathlib import Path

from tirx_cuda import sim

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "debugging.md").read_text()


def test_the_worked_example_prints_the_report_on_the_page(capsys):
    runpy.run_path(str(ROOT / "examples" / "debug_missing_wait.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.endswith("the result is right.\n")
    shown = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]
    for pattern in (r"debug_missing_wait\.py:\d+", r"`tile_ptr`", r"`[\w.]+ "):
        assert set(re.findall(pattern, printed)) == set(re.findall(pattern, shown))


def test_the_page_names_everything_public():
    assert [name for name in sim.__all__ if name not in PAGE] == []
