"""Reads a loop nest as one expression, which gives each output element in terms of the function's parameters."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...backend.calls import is_call_to
from ...nvgpu.statements import Expr, cast
from ...walking import find
from ...workarounds import is_row_major
from ..elementwise.expressions import (
    dtype_of,
    identity,
    name_of,
    nodes_of,
    operands_of,
    substitute,
    transform,
    variables_of,
    without_lets,
)
from ..elementwise.indices import Atom, NoMatch, Poly, Space, brief, digits

MAX_LOADS = 200  # each load becomes a kernel argument
_SUM = "tirx_cuda.sum"


def as_sum(value: Expr) -> tuple[Expr, list[Any]] | None:
    """The term of a sum and its reduction variables, or None if the value is not a sum."""
    if is_call_to(value, "tirx.call_pure_extern") and value.args[0].value == _SUM:
        return value.args[1], list(value.args[2:])
    return None


@dataclass(frozen=True)
class Definition:
    """`buffer[indices] = value`, for each element, where the guards hold."""

    buffer: Any
    indices: tuple[Expr, ...]
    value: Expr
    guards: tuple[Expr, ...]
    loops: tuple[Atom, ...]  # the loops around the store
    summed: frozenset[Atom]  # the reduction loops. The value is final only after they end.


@dataclass(frozen=True)
class _Scope:
    names: Mapping[Any, Expr]
    loops: tuple[Atom, ...] = ()
    guards: tuple[Expr, ...] = ()


def read_function(func: Any) -> tuple[Space, Definition]:
    """The definition of the function's single output, with every intermediate buffer inlined."""
    buffers = [parameter for parameter in func.params if tirx.is_buffer_var(parameter)]
    for buffer in buffers:
        if buffer.scope() != "global" or buffer.ty.dtype.dtype.lanes != 1 or not is_row_major(buffer):
            raise NoMatch(f"{buffer.name} is no plain array of numbers in global memory")
    reader = _Reader(Space(find(tvm.ir.Var, [[*buffer.shape, *buffer.strides] for buffer in buffers])), buffers)
    reader.read(func.body, _Scope({}))
    outputs = [reader.definitions[buffer] for buffer in buffers if buffer in reader.definitions]
    if len(outputs) != 1:
        raise NoMatch(
            f"it writes {' and '.join(output.buffer.name for output in outputs) or 'nothing'}, not one output"
        )
    return reader.space, outputs[0]


def _shared(ours: Sequence[Atom], theirs: Sequence[Atom]) -> frozenset[Atom]:
    return frozenset(ours) & frozenset(theirs)


class _Reader:
    def __init__(self, space: Space, parameters: list[Any]) -> None:
        self.space, self._parameters = space, parameters
        self.definitions: dict[Any, Definition] = {}
        # For each read: the buffer, and the loops in which a later store would reach the read's next iteration.
        self._reads: list[tuple[Any, frozenset[Atom]]] = []
        self._distinct: dict[Any, Expr] = {}  # the expressions seen so far, for common subexpression elimination
        # Buffers that are initialized on the first iteration of these loops.
        self._cleared: dict[Any, frozenset[Atom]] = {}

    def read(self, statement: Any, scope: _Scope) -> None:
        if isinstance(statement, tirx.SeqStmt):
            for child in statement.seq:
                if isinstance(child, tirx.Bind):
                    scope = self._bind(child, scope)
                else:
                    self.read(child, scope)
        elif isinstance(statement, tirx.For):
            self._loop(statement, scope)
        elif isinstance(statement, tvm.s_tir.SBlockRealize):
            self._block(statement, scope)
        elif isinstance(statement, tirx.IfThenElse) and statement.else_case is None:
            condition = self._inline(statement.condition, scope)
            if (loops := self._first_iteration_of(condition)) is not None:
                self._initialise(statement.then_case, scope, loops)
            else:
                self.read(statement.then_case, replace(scope, guards=(*scope.guards, condition)))
        elif isinstance(statement, tirx.BufferStore):
            self._store(statement, scope)
        elif not isinstance(statement, tirx.AllocBuffer) and not (
            isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)
        ):
            raise NoMatch(f"it has a statement of the kind {type(statement).__name__}, besides loops and stores")

    def _bind(self, statement: Any, scope: _Scope) -> _Scope:
        if not tvm.ir.is_prim_expr(statement.value):
            raise NoMatch(f"it binds {statement.var.name}, which is no number")
        return replace(scope, names={**scope.names, statement.var: self._inline(statement.value, scope)})

    def _loop(self, loop: Any, scope: _Scope) -> None:
        value, extent = self._inline(loop.min, scope), self.space.poly(self._inline(loop.extent, scope))
        if extent.axes or (loop.step is not None and self.space.poly(loop.step) != 1):
            raise NoMatch(f"the loop over {loop.loop_var.name} has a step, or an extent that varies")
        if extent != 1:
            var = tirx.Var(loop.loop_var.name, dtype_of(loop.loop_var))
            value, scope = value + var, replace(scope, loops=(*scope.loops, self.space.add_axis(var, extent)))
        self.read(loop.body, replace(scope, names={**scope.names, loop.loop_var: value}))

    def _block(self, realize: Any, scope: _Scope) -> None:
        block = realize.block
        if block.match_buffers:
            raise NoMatch(f"the block {block.name_hint} reads its buffers through match_buffer")
        bound = [
            (iter_var, self._inline(value, scope))
            for iter_var, value in zip(block.iter_vars, realize.iter_values, strict=True)
        ]
        if not (isinstance(realize.predicate, tirx.IntImm) and realize.predicate.value):
            scope = replace(scope, guards=(*scope.guards, self._inline(realize.predicate, scope)))
        scope = replace(scope, names={**scope.names, **{iter_var.var: value for iter_var, value in bound}})
        if block.init is not None:
            starts = [
                value - iter_var.dom.min for iter_var, value in bound if iter_var.iter_type == tirx.IterVar.CommReduce
            ]
            if (loops := self._zero_together(starts)) is None:
                raise NoMatch(f"the block {block.name_hint} does not start its reduction on the first turn")
            self._initialise(block.init, scope, loops)
        self.read(block.body, scope)

    def _zero_together(self, values: list[Expr]) -> frozenset[Atom] | None:
        """The loops that are all 0 exactly when the values are all 0, or None if there is no such set."""
        polys = [self.space.poly(value) for value in values]
        if any(digits(poly) is None for poly in polys):
            return None
        loops = frozenset(atom for poly in polys for atom in poly.atoms if atom.axes)
        return None if any(atom.quotient for atom in loops) else loops

    def _first_iteration_of(self, condition: Expr) -> frozenset[Atom] | None:
        if isinstance(condition, tirx.And):
            first, second = self._first_iteration_of(condition.a), self._first_iteration_of(condition.b)
            return None if first is None or second is None else first | second
        return self._zero_together([condition.a - condition.b]) if isinstance(condition, tirx.EQ) else None

    def _initialise(self, statement: Any, scope: _Scope, first_of: frozenset[Atom]) -> None:
        """Treat a store on the first iteration of some loops as if it came before those loops."""
        if not isinstance(statement, tirx.BufferStore):
            raise NoMatch("a reduction starts with more than one store")
        if statement.buffer in self.definitions and first_of & set(self.definitions[statement.buffer].loops):
            raise NoMatch(f"{statement.buffer.name} is cleared in the middle of a sum")
        self._store(statement, replace(scope, loops=tuple(loop for loop in scope.loops if loop not in first_of)))
        defined = self.definitions[statement.buffer]
        used = variables_of(*defined.indices, defined.value, *defined.guards)
        if any(var.same_as(loop.var) for var in used for loop in first_of):
            raise NoMatch(f"only a part of {statement.buffer.name} is set")
        self._cleared[statement.buffer] = first_of

    def _store(self, store: Any, scope: _Scope) -> None:
        buffer, value = store.buffer, store.value
        indices = tuple(self._inline(index, scope) for index in store.indices)
        self._solve(buffer, indices, indices)
        before, offset = self.definitions.get(buffer), self.space.offset(buffer, indices, compact=True)
        outer = _shared(before.loops, scope.loops) if before else frozenset()
        # The loops in which the same element is written repeatedly without being reinitialized.
        repeats = frozenset(scope.loops) - offset.axes - outer
        self_loads = [load for load in find(tvm.ir.TensorLoad, value) if load.source.same_as(buffer)]
        for load in self_loads:
            if self.space.offset(buffer, [self._inline(at, scope) for at in load.indices], compact=True) != offset:
                raise NoMatch(f"an element of {buffer.name} is made from another one")
        if before and not self._is_same_iteration(outer, self._solve(buffer, before.indices, indices)):
            raise NoMatch(f"the stores to {buffer.name} in one loop overwrite each other out of order")
        if any(read.same_as(buffer) and loops & set(scope.loops) for read, loops in self._reads):
            raise NoMatch(f"{buffer.name} is read before it is complete")
        if self._cleared.pop(buffer, repeats) != repeats:
            raise NoMatch(f"{buffer.name} is not cleared just once for each sum")
        if before and (len(before.guards) != len(scope.guards) or (scope.guards and not self_loads)):
            raise NoMatch(f"{buffer.name} is written under different conditions")
        if self_loads and repeats:
            value = self._sum(store, self_loads, scope, repeats)
        else:
            value = self._inline(value, scope, writing=buffer)
            if repeats and buffer in self._parameters:
                raise NoMatch(f"each element of {buffer.name} is written many times")
        if sum(isinstance(node, tvm.ir.TensorLoad) for node in nodes_of(value)) > MAX_LOADS:
            raise NoMatch(f"an element of it is made of more than {MAX_LOADS} different loads")
        summed = repeats if self_loads else frozenset()
        self.definitions[buffer] = Definition(buffer, indices, value, scope.guards, scope.loops, summed)

    def _sum(self, store: Any, self_loads: list[Any], scope: _Scope, loops: frozenset[Atom]) -> Expr:
        value, name = store.value, store.buffer.name
        sides = [(value.a, value.b), (value.b, value.a)] if isinstance(value, tirx.Add) else []
        term = next((term for total, term in sides if total.same_as(self_loads[0])), None)
        if (
            term is None
            or len(self_loads) != 1
            or any(load.same_as(self_loads[0]) for load in find(tvm.ir.TensorLoad, term))
        ):
            raise NoMatch(f"{name} is reduced by something other than a sum")
        if store.buffer not in self.definitions:
            raise NoMatch(f"{name} is not set to zero before the sum")
        start = self._inline(self_loads[0], scope, writing=store.buffer)
        while isinstance(start, tirx.Cast):
            start = start.value
        if not isinstance(start, tirx.IntImm | tirx.FloatImm) or start.value != 0:
            raise NoMatch(f"the sum in {name} starts from {brief(start)}, not from zero")
        variables = [loop.var for loop in scope.loops if loop in loops]
        return tirx.call_pure_extern(dtype_of(value), _SUM, self._inline(term, scope), *variables)

    def _inline(self, value: Expr, scope: _Scope, writing: Any = None) -> Expr:
        def visit(node: Any) -> Expr:
            if isinstance(node, tvm.ir.TensorLoad):
                return self._load(node, scope, is_update=node.source.same_as(writing))
            return cast(scope.names[node], dtype_of(node)) if node in scope.names else node

        return transform(transform(without_lets(value), visit), self._shared)

    def _shared(self, node: Expr) -> Expr:
        """The first node that computed the same value, so that a common subexpression is inlined only once."""
        key: Any = (name_of(node), dtype_of(node), *map(identity, operands_of(node)))
        if isinstance(node, tvm.ir.TensorLoad):
            key = node.source, key
            with contextlib.suppress(NoMatch):
                key = node.source, self.space.offset_of(node, compact=True)
        elif isinstance(node, tirx.IntImm | tirx.FloatImm | tvm.ir.StringImm):
            key = key, repr(node.value)
        elif not operands_of(node) or getattr(node, "attrs", None):
            return node
        return self._distinct.setdefault(key, node)

    def _load(self, load: Any, scope: _Scope, is_update: bool) -> Expr:
        buffer, defined = load.source, self.definitions.get(load.source)
        shared = _shared(defined.loops, scope.loops) if defined else frozenset()
        if not is_update:
            self._reads.append((buffer, frozenset(scope.loops) - shared))
        if defined is None:
            if buffer not in self._parameters:
                raise NoMatch(f"{buffer.name} is read before it is written")
            return load
        values = self._solve(buffer, defined.indices, load.indices)
        # In a loop shared by the store and the load, the element must be this iteration's. The store's other loops must
        # have ended.
        same_iteration = self._is_same_iteration(shared, values)
        left_over = [loop for loop in defined.loops if loop.var not in values and loop not in shared | defined.summed]
        if not same_iteration or left_over or shared & defined.summed or buffer in self._cleared:
            raise NoMatch(f"{buffer.name} is read before it is complete, or after it is overwritten")
        for guard in defined.guards:
            if not any(tvm_ffi.structural_equal(substitute(guard, values), other) for other in scope.guards):
                raise NoMatch(f"{buffer.name} is written only where {brief(guard)}")
        return substitute(defined.value, values)

    def _is_same_iteration(self, loops: frozenset[Atom], values: Mapping[Any, Expr]) -> bool:
        return all(self.space.poly(values.get(loop.var, loop.var)) == Poly.of(loop) for loop in loops)

    def _solve(self, buffer: Any, written: Sequence[Expr], wanted: Sequence[Expr]) -> dict[Any, Expr]:
        """Solve for the loop iteration that writes the wanted element. The loops must write each element once."""
        space = self.space
        by_axis = [(space.poly(index), space.poly(size)) for index, size in zip(written, buffer.shape, strict=True)]
        flat = [(space.offset(buffer, written, compact=True), space.size(buffer.shape))]
        for parts in (by_axis, flat):
            found = [decomposed[0] for index, size in parts if (decomposed := digits(index)) and decomposed[1] == size]
            atoms = [atom for axis_digits in found for atom, _ in axis_digits]
            if len(found) == len(parts) and len(set(atoms)) == len(atoms) and not any(atom.quotient for atom in atoms):
                break
        else:
            raise NoMatch(f"the loops do not write each element of {buffer.name} once")
        targets = wanted if parts is by_axis else [space.offset(buffer, wanted, compact=True).expr()]
        values = {}
        for places, target in zip(found, targets, strict=True):
            for position, (atom, stride) in enumerate(places):
                value = cast(target, "int64") // stride.expr() if position else target
                is_top = position == len(places) - 1
                values[atom.var] = value if is_top else cast(value, "int64") % (atom.extent or stride).expr()
        return values
