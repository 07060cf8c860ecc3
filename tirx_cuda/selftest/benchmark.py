"""The step `benchmark`: times the benchmark suites against the peer that each goal refers to."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import closing

from ..backend.chips import Chip
from ..suites import documents, goals, peers
from ..suites.running import Row, run_shapes
from ..tuning.builds import upload
from ..tuning.harness import DEFAULT_TIMEOUT, Harness
from ..tuning.shapes import Shape, describe
from .session import Session

NAME = "benchmark"
_TURNS = 9


def _shapes(session: Session) -> dict[str, Shape]:
    """Return the shapes in running order: the headline suites first, then those that need torch.compile, and last those
    with no goal.
    """
    with_goals = {suite for goal in goals.goals_of(session.chip) for suite in goal.suites}
    shapes = sorted(
        goals.shipped_shapes(session.chip), key=lambda shape: (shape.suite not in with_goals, any(shape.fusion))
    )
    if session.is_rehearsal:
        firsts = (next(suite) for _, suite in itertools.groupby(shapes, lambda shape: shape.suite))
        shapes = [shape._replace(problem=shape.problem.smallest()) for shape in firsts]
    has_torch = "torch" in _packages(session)
    return named(shape for shape in shapes if has_torch or shape.suite != goals.HOST_SUITE)


def named(shapes: Iterable[Shape]) -> dict[str, Shape]:
    """Shapes that are described alike, such as a softmax and a norm of one size, are numbered."""
    result, counts = {}, Counter[str]()
    for shape in shapes:
        counts[name := f"{shape.suite} {describe(shape)}"] += 1
        result[name if counts[name] == 1 else f"{name} ({counts[name]})"] = shape
    return result


def _packages(session: Session) -> frozenset[str]:
    """Return the installed peer packages. A rehearsal has none, since PyTorch cannot see the simulated GPU."""
    return frozenset() if session.is_rehearsal else peers.installed()


def _turns(session: Session) -> int:
    return 3 if session.is_rehearsal else _TURNS


def items(session: Session) -> list[str]:
    return list(_shapes(session))


def headline_items(session: Session) -> list[str]:
    return [name for name, shape in _shapes(session).items() if shape.suite in goals.HEADLINE_SUITES]


def peers_with_goals(shape: Shape, chip: Chip, packages: frozenset[str]) -> list[peers.Peer]:
    """Return the peers that goals refer to: the first one, or all four for the host-time suite."""
    found = list(peers.peers_of(shape, chip, packages))
    return found if shape.suite == goals.HOST_SUITE else found[:1]


def run(session: Session, names: list[str]) -> None:
    shapes, chip, packages = _shapes(session), session.chip, _packages(session)
    peers_of = functools.partial(peers_with_goals, chip=chip, packages=packages)
    timeout = session.timeout(DEFAULT_TIMEOUT)
    harness = Harness(timeout=timeout, builders=session.builders, needs_torch="torch" in packages, prepare=upload)
    with closing(harness):
        rows = run_shapes([shapes[name] for name in names], chip, harness, peers_of, turns=_turns(session))
        for name in names:
            session.check_time()
            row = next(rows)
            failure = documents.own_failure(row)
            session.finish(NAME, name, {"row": row} | ({"failure": failure} if failure else {}), _remark(row))


def _remark(row: Row) -> str:
    """Summarize a row, so that the run's console output has its ratios even if the files are lost."""
    ratios = (
        f"{peer['ratio']:.2f} times as fast as {peer['name']}" if "ratio" in peer else f"{peer['name']} did not run"
        for peer in row["peers"]
    )
    return ", ".join([f"{row.get('microseconds', math.nan):.1f} us", *ratios])


def rows_of(session: Session) -> list[Row]:
    return [result["row"] for result in session.results(NAME).values() if "row" in result]


def save(session: Session) -> None:
    if rows := rows_of(session):
        verdicts = [] if session.is_rehearsal else list(goals.verdicts(session.chip, rows))
        document = documents.new_document(session.machine, _turns(session)) | {"rows": rows, "goals": verdicts}
        documents.save(document, session.folder)
