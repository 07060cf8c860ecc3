"""Writes the statements of vectorized nodes: once in a `Scope`, or for each of a thread's items in a `Tile`."""

import functools
import itertools
import operator
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from ....backend.assertions import checked_index
from ....enums.nvvm import NVVMMemorySpace
from ....nvgpu.addresses import offset_address
from ....nvgpu.packing import NARROW_FLOATS, load_words, pack, word_layout
from ....nvgpu.statements import Expr, all_of, assign, cast, nvvm, registers, unrolled, variable, when
from ....nvgpu.tiles import size_of
from ...elementwise.indices import Atom
from ...elementwise.precision import wrapped
from ..graph import COLLECTIVES, Node, walk
from ..reducers import REDUCERS
from .numerics import bit_cast, bits_type

_EFFECTS = ("load_vector", "check")  # they may fault, so they stand under the condition of their scope
_CHEAP = ("constant", "variable", "number", "lane")


@dataclass(frozen=True)
class Memory:
    """Where a tensor parameter is."""

    start: Expr
    space: NVVMMemorySpace = NVVMMemorySpace.Global
    is_stored: Expr = True  # false in a CTA that only repeats what another one stores

    def address(self, offset_bytes: Expr) -> Expr:
        if self.space is NVVMMemorySpace.Global:
            return offset_address(self.start, offset_bytes)
        return self.start + cast(offset_bytes, "uint32")


class Scope:
    """Straight-line code. `inside` is false in a thread that has nothing to compute, and must not touch the tensors.

    `arguments` has the `Memory` or the value of each parameter. A kernel gives reductions and scans their values by
    `define`.
    """

    def __init__(
        self,
        arguments: Sequence[Any],
        variables: Mapping[Atom, Expr],
        inside: Expr = True,
        known: Mapping[Node, Any] | None = None,
    ) -> None:
        self.arguments, self.variables, self.inside = arguments, variables, inside
        self.known: ChainMap[Node, Any] = ChainMap({}, known or {})  # type: ignore[arg-type]

    def nested(self, variables: Mapping[Atom, Expr] | None = None, inside: Expr = True) -> "Scope":
        """Return the scope of a loop body or a branch, whose variables are not visible afterwards."""
        return Scope(self.arguments, {**self.variables, **(variables or {})}, all_of(self.inside, inside), self.known)

    def define(self, node: Node, value: Any) -> None:
        self.known[node] = value

    def missing(self, roots: Sequence[Node]) -> list[Node]:
        """Return the nodes that the roots need and that have no value yet, in topological order."""
        return [node for node in walk(roots, self.known.__contains__) if node not in self.known]

    def values(self, roots: Sequence[Node]) -> list[Any]:
        nodes = self.missing(roots)
        uses = Counter([*roots, *(operand for node in nodes for operand in node.operands)])
        # TVM would turn `not a < b` into `b <= a`, which differs for NaN.
        uses.update(node.operands[0] for node in nodes if node.op == "Not")
        for node in sorted(nodes, key=_load_depths(nodes).__getitem__):
            value = self._build(node, [self.known[operand] for operand in node.operands])
            is_kept = (uses[node] > 1 or node in roots) and node.op not in (*_CHEAP, *_EFFECTS, "store_vector")
            self.known[node] = variable(value, "value") if is_kept else value
        return [self.known[root] for root in roots]

    def store(self, stores: Sequence[Node], condition: Expr = True) -> None:
        """Emit the stores. `condition` selects one of several threads that hold the same values."""
        self.values([operand for store in stores for operand in store.operands])
        with when(all_of(self.inside, condition)):
            for store in stores:
                guard, offset, *values = (self.known[operand] for operand in store.operands)
                memory = self.arguments[store.attr.parameter]
                is_bits = store.dtype in NARROW_FLOATS and store.operands[2].dtype != "float32"
                with when(all_of(store.operands[0].attr is True or guard, memory.is_stored)):
                    words = pack(values, bits_type(store.dtype) if is_bits else store.dtype)
                    nvvm.store(self._address(store, offset), words, space=memory.space)

    def _address(self, access: Node, offset: Expr) -> Expr:
        offset_bytes = (cast(offset, "int64") + access.attr.start) * size_of(access.dtype)
        return self.arguments[access.attr.parameter].address(offset_bytes)

    def load(self, node: Node, words: Sequence[Expr]) -> None:
        """Emit a vector load into the given registers. Its operands must have been computed."""
        guard, offset = (self.known[operand] for operand in node.operands)
        is_wanted, space = (
            all_of(self.inside, node.operands[0].attr is True or guard),
            self.arguments[node.attr.parameter].space,
        )
        if space is NVVMMemorySpace.Global:
            load_words(words, self._address(node, offset), is_wanted)
        else:
            with when(is_wanted):
                nvvm.load(words, self._address(node, offset), space=space)

    def _build(self, node: Node, operands: list[Any]) -> Any:
        match node.op:
            case "constant":
                return constant(node.attr, node.dtype)
            case "variable":
                return cast(self.variables[node.attr], node.dtype)
            case "number":
                return self.arguments[node.attr]
            case "lane":
                return operands[0][node.attr]
            case "load_vector":
                count, dtype = word_layout(node.attr.lanes * size_of(node.dtype), node.dtype)
                array = registers(count, dtype, "loaded")
                self.load(node, words := [array[at] for at in range(count)])
                return words
            case "element":
                return _element(operands[0], node.attr, node.dtype)
            case "check":
                index = variable(0, "index", "int64")
                with when(all_of(self.inside, node.operands[0].attr is True or operands[0])):
                    assign(index, checked_index(operands[1], operands[2], node.attr[1], wraps=node.attr[0]))
                return index
        return _operation(node, operands)


def constant(value: float, dtype: str) -> Expr:
    """The least int32 gets a variable. Its C literal is a long, for which CUDA's `max` is ambiguous."""
    literal = tirx.const(value, dtype)
    return variable(literal, "least") if (value, dtype) == (-(1 << 31), "int32") else literal


def _element(words: Sequence[Expr], position: int, dtype: str) -> Expr:
    if (size := size_of(dtype)) >= 4:
        return words[position]
    bits = cast(words[position * size // 4], "uint32") >> cast(position * size % 4 * 8, "uint32")
    return cast(cast(bits, bits_type(dtype)), dtype)


def _operation(node: Node, operands: list[Expr]) -> Expr:
    if node.op == "apply":
        return node.attr(*operands)
    if node.op == "extern":
        return tirx.call_pure_extern(node.dtype, node.attr, *operands)
    if node.op == "Cast":
        return tirx.Cast(node.dtype, *operands)
    if node.op in ("Maximum", "Minimum"):
        return REDUCERS[node.op].combine(*operands)
    if node.op[0].isupper():
        return wrapped(getattr(tirx, node.op)(*operands))
    dialect = "prim" if node.op in ("ceil", "log2", "clz") else "tirx"  # TVM registers these few apart from the rest
    return tvm.ir.Call(f"{dialect}.{node.op}", operands, ret_ty=node.dtype)


def _load_depths(nodes: Sequence[Node]) -> dict[Node, int]:
    """Return each node's depth in loads and checks. Sorting by it issues independent loads first."""
    depths: dict[Node, int] = {}
    for node in nodes:
        own = (depths[operand] + (operand.op in _EFFECTS) for operand in node.operands if operand in depths)
        depths[node] = max(own, default=0)
    return depths


class Tile:
    """The `items` of a thread, which differ in the values of some axes. `place(item)` gives those, and `inside`.

    All items are loaded before any is used, and stay in registers for as long as the tile is.
    """

    def __init__(
        self, scope: Scope, axes: Sequence[Atom], items: int, place: Callable[[Expr], tuple[Sequence[Expr], Expr]]
    ) -> None:
        self.scope, self.items, self._axes, self._place = scope, items, axes, place
        self._held: dict[Node, Callable[[Expr], Any]] = {}

    def define(self, node: Node, of_item: Callable[[Expr], Any]) -> None:
        self._held[node] = of_item

    def missing(self, roots: Sequence[Node]) -> list[Node]:
        def is_known(node: Node) -> bool:
            return node in self._held or node in self.scope.known

        return [node for node in walk(roots, is_known) if not is_known(node)]

    def load(self, roots: Sequence[Node]) -> None:
        """Start each load of the roots that does not have to wait for a reduction or a scan."""
        nodes, waiting = self.missing(roots), set[Node]()
        for node in nodes:
            if node.op in COLLECTIVES or waiting.intersection(node.operands):
                waiting.add(node)
        depth_of = _load_depths(nodes).__getitem__
        ready = sorted((node for node in nodes if node.op in _EFFECTS and node not in waiting), key=depth_of)
        for _, group in itertools.groupby(ready, depth_of):
            effects = list(group)
            self.scope.values([node for node in effects if node.axes.isdisjoint(self._axes)])
            self._hold([node for node in effects if not node.axes.isdisjoint(self._axes)])

    def _hold(self, effects: Sequence[Node]) -> None:
        if not effects:
            return
        arrays = {}
        for node in effects:
            is_load = node.op == "load_vector"
            count, dtype = (
                word_layout(node.attr.lanes * size_of(node.dtype), node.dtype) if is_load else (1, node.dtype)
            )
            arrays[node] = slices_of(registers(self.items * count, dtype, "loaded"), count)
        for item, scope in self._each_item([operand for node in effects for operand in node.operands]):
            for node, array in arrays.items():
                if node.op == "load_vector":
                    scope.load(node, array(item))
                else:
                    assign(array(item)[0], scope.values([node])[0])
        for node, array in arrays.items():
            self.define(node, array if node.op == "load_vector" else lambda item, array=array: array(item)[0])  # type: ignore[misc]

    def join_loads(self, zero: Expr) -> None:
        """Make the first word of each vector depend on all the loads, through a zero that the compiler cannot see.

        ptxas would otherwise save registers by issuing some loads only after others have arrived.
        """
        loads = (words_of for node, words_of in self._held.items() if node.op == "load_vector")
        words = [words_of(item)[0] for words_of in loads for item in range(self.items)]
        words = [word for word in words if word.ty.dtype.bits == 32]
        joined = variable(functools.reduce(operator.and_, (bit_cast("uint32", word) for word in words), zero), "joined")
        for word in words:
            assign(word, bit_cast(str(word.ty.dtype), bit_cast("uint32", word) | joined))

    def each_item(self, roots: Sequence[Node]) -> Iterator[tuple[Expr, Scope]]:
        """Emit a loop over the items, and yield each with a scope in which the roots have their values."""
        self.load(roots)
        return self._each_item(roots)

    def _each_item(self, roots: Sequence[Node]) -> Iterator[tuple[Expr, Scope]]:
        hoist(self.scope, self._axes, roots, self.missing(roots))
        for item in unrolled(self.items):
            indices, inside = self._place(item)
            scope = self.scope.nested(dict(zip(self._axes, indices, strict=True)), inside)
            for node in walk(roots, self._held.__contains__):
                if node in self._held:
                    scope.define(node, self._held[node](item))
            scope.values(roots)
            yield item, scope

    def store(self, stores: Sequence[Node]) -> None:
        for _, scope in self.each_item([operand for store in stores for operand in store.operands]):
            scope.store(stores)


def hoist(scope: Scope, axes: Sequence[Atom], roots: Sequence[Node], nodes: Sequence[Node]) -> None:
    """Before a loop over the axes, compute those of the `nodes` that do not depend on them."""
    varying = [node for node in nodes if not node.axes.isdisjoint(axes)]
    inputs = dict.fromkeys([*roots, *(operand for node in varying for operand in node.operands)])
    scope.values([node for node in inputs if node.axes.isdisjoint(axes) and node.op != "prefix"])


def slices_of(array: Any, count: int) -> Callable[[Expr], list[Expr]]:
    """Return a function from an item to its `count` registers of the array."""
    return lambda item: [array[item * count + at] for at in range(count)]
