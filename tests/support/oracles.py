"""Reading the expected values in tests/data/oracles."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "data" / "oracles"


def load(name):
    """A JSON file's value, or a JSON Lines file's list of rows."""
    text = (FOLDER / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)
