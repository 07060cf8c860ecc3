"""From a step's products to its scores: the scale, the score's function and the masks, all in place."""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any

from tvm.tirx.script import builder as T

from ...nvgpu import Fragment
from ...nvgpu.addresses import offset_address
from ...nvgpu.packing import load_global
from ...nvgpu.statements import Expr, all_of, cast, minimum, unrolled, variable, when
from ..core.arguments import Arguments
from ..core.operand import Operand
from ..elementwise.fast_math import emit_value
from .scheduler import WorkTile


class Scoring:
    """For one warp's rows of a work tile, which `layout` describes."""

    def __init__(self, arguments: Arguments[Any], work: WorkTile, layout: Fragment) -> None:
        self._arguments, self._problem, self._work, self._layout = arguments, work.tiling.problem, work, layout
        self._halves = list(itertools.product(range(layout.blocks), range(layout.layout.halves)))
        self._of_rows = [
            {each.name: self._for_row(each, layout.row(*half)) for each in self._problem.score_operands}
            for half in self._halves
        ]
        last_row = layout.first_row + layout.blocks * layout.layout.rows - 1
        # Between these, every row of the warp sees every key.
        self._start = variable(self._first_key(work.position(last_row)), "clear_start")
        self._end = variable(self._end_of_keys(work.position(layout.first_row)), "clear_end")

    def apply(self, scores: Fragment, key: Expr) -> None:
        """`key` is that of the first column."""
        if self._problem.changes_scores:
            self._change(scores, key)
        is_cut = key + scores.columns > self._end
        with when(T.Or(is_cut, key < self._start) if self._problem.window else is_cut):
            self._mask(scores, key)

    def _first_key(self, position: Expr) -> Expr:
        return position - self._problem.window + 1 if self._problem.window else 0

    def _end_of_keys(self, position: Expr) -> Expr:
        reach, length = self._problem.reach, self._work.keys.length
        return T.min(position + reach, length) if reach else cast(length, "int32")

    def _mask(self, scores: Fragment, key: Expr) -> None:
        """The limits move to the thread's first column, so that each test is against a constant."""
        own = key + scores.column(0)
        columns, positions = replace(scores, lane=0).column_indices(), scores.row_indices().map(self._work.position)
        limits = [positions.map(lambda position: self._end_of_keys(position) - own)]
        if self._problem.window:
            limits.append(positions.map(lambda position: self._first_key(position) - own))

        def masked(score: Expr, column: Expr, end: Expr, *start: Expr) -> Expr:
            return T.Select(all_of(column < end, *(column >= each for each in start)), score, T.float32(-math.inf))

        scores.assign(scores.map(masked, columns, *limits))

    def _for_row(self, operand: Operand, row: Expr) -> Expr:
        """Its value, or if that varies with the key, its row's address. Padding reads the nearest row that exists."""
        arguments, work = self._arguments, self._work
        if operand.is_number:
            return arguments.value(operand)
        query, head = (
            minimum(work.query(row), work.queries.length - 1),
            minimum(work.head(row), self._problem.heads - 1),
        )
        address = variable(arguments.address(operand, b=work.queries.batch, h=head, m=query), "row")
        return address if "n" in operand.axes else variable(load_global(address, 1, operand.dtype)[0], operand.name)

    def _pair_of(self, operand: Operand, of_row: Expr, key: Expr) -> list[Expr]:
        if "n" not in operand.axes:
            return [of_row] * 2
        arguments, width = self._arguments, min(2, self._problem.vector(operand))
        stride = arguments.tensors[operand.name].strides["n"] * operand.size
        places = [(offset_address(of_row, cast(key + at, "int64") * stride), key + at) for at in range(0, 2, width)]
        load = functools.partial(load_global, count=width, dtype=operand.dtype)
        return [value for address, own in places for value in load(address, inside=own < arguments.extents["n"])]

    def _change(self, scores: Fragment, key: Expr) -> None:
        operands = self._problem.score_operands
        for group in unrolled(scores.groups):
            own, shared = key + scores.column(group), dict[str, list[Expr]]()
            for (block, half), of_row in zip(self._halves, self._of_rows, strict=True):
                pairs = {
                    each: shared.get(each.name) or self._pair_of(each, of_row[each.name], own) for each in operands
                }
                shared = {each.name: pair for each, pair in pairs.items() if not {*"hm"} & {*each.axes}}
                for at in range(2):
                    inputs, row = [pair[at] for pair in pairs.values()], scores.row(block, half)
                    value = self._score(scores[block, group, half, at], inputs, row, own + at)
                    scores.set((block, group, half, at), emit_value(value))

    def _score(self, product: Expr, inputs: list[Expr], row: Expr, key: Expr) -> Expr:
        problem, work = self._problem, self._work
        score = product * problem.scale_of(self._arguments)
        if problem.score:
            indices = work.queries.batch, work.head(row), work.position(row), key
            score = cast(problem.score(score, inputs[: len(problem.score.inputs)], indices), "float32")
        if problem.mask and problem.mask.dtype == "bool":
            return T.Select(inputs[-1], score, T.float32(-math.inf))
        return score + inputs[-1] if problem.mask else score
