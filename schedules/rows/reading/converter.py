"""`Converter`: a function's parameters, sizes and expressions, in the terms of a `Graph`."""

import math
import string
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ....backend.assertions import CHECKED_INDEX
from ....backend.names import safe_name
from ....nvgpu.packing import NARROW_FLOATS
from ....nvgpu.statements import Expr, cast
from ....walking import find
from ....workarounds import is_row_major
from ...elementwise.expressions import dtype_of, fold, name_of, tree_size, variables_of, without_lets
from ...elementwise.indices import Atom, NoMatch, Poly, brief
from ..functions import EXTERNS, FUNCTIONS
from ..graph import Graph, Node, common_factor, is_data, walk
from ..program import Parameter, Size

_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *_INTEGERS, *NARROW_FLOATS, "float32", "float64")
TOPI_SCANS = ("cumsum_generic", "cumprod_generic")  # the names of their blocks
_LETTERS = "m" + string.ascii_lowercase.replace("m", "")


def parameters_of(func: Any) -> list[Any]:
    """Return the tensor parameters. Raises `NoMatch` unless each is a compact array in global memory."""
    buffers = [parameter for parameter in func.params if tirx.is_buffer_var(parameter)]
    for buffer in buffers:
        if buffer.scope() != "global" or buffer.strides or not is_row_major(buffer):
            raise NoMatch(f"{buffer.name} is no compact array in global memory")
    return buffers


def _distinct_names(parameters: Sequence[Any]) -> list[str]:
    names = [safe_name(parameter.name) for parameter in parameters]
    return names if len(set(names)) == len(names) else [f"{name}_{position}" for position, name in enumerate(names)]


def _checked_dtype(dtype: str) -> str:
    if dtype not in DTYPES:
        raise NoMatch(f"it has values of the type {dtype}")
    return dtype


class Converter:
    def __init__(self, func: Any) -> None:
        self.graph, self.sizes = Graph(), list[Size]()
        self.positions = {parameter: position for position, parameter in enumerate(func.params)}
        self._derived: dict[Poly, Atom] = {}
        self._variables: dict[Any, Node] = {}
        buffers = parameters_of(func)
        # TOPI's scans declare a symbolic offset for their input, though no caller has a reason to pass one.
        self._has_views = all(block.name_hint not in TOPI_SCANS for block in find(tvm.s_tir.SBlock, func.body))
        extents = [size for buffer in buffers for size in buffer.shape]
        visitors = [
            (tirx.For, lambda loop: extents.append(loop.extent)),
            (tvm.s_tir.SBlock, lambda block: extents.extend(n for buffer in block.alloc_buffers for n in buffer.shape)),
        ]
        tvm_ffi.structural_walk(func.body, visitors)
        symbolic = [extent for extent in extents if not isinstance(extent, tirx.IntImm)]
        known = {*self.positions, *variables_of(*(size for buffer in buffers for size in buffer.shape))}
        for variable in (variable for variable in variables_of(*symbolic) if variable in known):
            self._variables[variable] = self.graph.index(Poly.of(self._add_size(variable)), dtype_of(variable))
        for scalar in (parameter for parameter in func.params if not tirx.is_buffer_var(parameter)):
            if _checked_dtype(dtype_of(scalar)) in NARROW_FLOATS:
                raise NoMatch(f"the scalar {scalar.name} is a {dtype_of(scalar)}")
            self._variables.setdefault(scalar, self.graph.node("number", dtype_of(scalar), attr=self.positions[scalar]))
        for extent in sorted(symbolic, key=tree_size):
            if known.issuperset(variables_of(extent)):
                self.extent(extent)
        self.parameters = tuple(map(self._parameter, func.params, _distinct_names(func.params)))

    def _parameter(self, parameter: Any, name: str) -> Parameter:
        if not tirx.is_buffer_var(parameter):
            return Parameter(name, dtype_of(parameter), None)
        dtype, start = _checked_dtype(str(parameter.dtype)), parameter.elem_offset
        offset = int(start) if isinstance(start, tirx.IntImm) else parameter.offset_factor * self._has_views
        alignment = math.gcd(16, parameter.data_alignment, offset * tvm.DataType(dtype).itemsize)
        return Parameter(name, dtype, self.shape(parameter), alignment)

    def _add_size(self, value: Expr, definition: Node | None = None) -> Atom:
        if len(self.sizes) == len(_LETTERS):
            raise NoMatch(f"it has more than {len(_LETTERS)} symbolic extents")
        self.sizes.append(Size(Atom(_LETTERS[len(self.sizes)]), value, definition))
        return self.sizes[-1].atom

    def shape(self, buffer: Any) -> tuple[Poly, ...]:
        return tuple(map(self.extent, buffer.shape))

    def extent(self, extent: Expr) -> Poly:
        """Convert an extent to a monomial. One such as `past + length` becomes a new size."""
        if isinstance(extent, tirx.IntImm):
            return Poly.of(max(0, int(extent)))
        if not all(self._variables.get(variable, self.graph.true).op == "index" for variable in variables_of(extent)):
            raise NoMatch(f"the extent {brief(extent)} is not made of sizes")
        poly = self._with_derived_sizes(self.graph.poly(self.convert(extent, {})))
        is_product = all(not (atom.quotient or is_data(atom)) for atom in poly.atoms)
        if is_product and len(poly.terms) <= 1 and all(factor > 0 for factor in poly.terms.values()):
            return poly
        if any(node.op == "access" for atom in poly.atoms if is_data(atom) for node in walk([atom.var])):
            raise NoMatch(f"the extent {brief(extent)} is read from a tensor")
        factor = common_factor(poly)
        primitive = poly.divide(Poly.of(factor))[0]
        value = tirx.max(cast(extent, "int64") // factor, 0)
        self._derived[primitive] = self._add_size(value, self.graph.index(primitive))
        return Poly.of(self._derived[primitive]) * factor

    def _with_derived_sizes(self, poly: Poly) -> Poly:
        if not self._derived or poly.axes or poly.value is not None:
            return poly
        factor = common_factor(poly)
        size = self._derived.get(poly.divide(Poly.of(factor))[0])
        return poly if size is None else Poly.of(size) * factor

    def convert(self, value: Expr, names: Mapping[Any, Node]) -> Node:
        """Convert an expression. A load becomes an "access" node of its buffer, with a guard and the indices."""

        def convert_one(expression: Expr, operands: list[Any]) -> Any:
            node = self._operation(expression, operands, names)
            if isinstance(node, Node) and node.op == "index" and self._derived:
                return self.graph.index(self._with_derived_sizes(node.attr), node.dtype)
            return node

        result: Node = fold(without_lets(value), convert_one)
        return result

    def _operation(self, expression: Expr, operands: Sequence[Any], names: Mapping[Any, Node]) -> Any:
        graph = self.graph
        if isinstance(expression, tvm.ir.StringImm):
            return str(expression.value)
        name, dtype = name_of(expression), _checked_dtype(dtype_of(expression))
        if isinstance(expression, tvm.ir.Var):
            if (node := names.get(expression) or self._variables.get(expression)) is None:
                raise NoMatch(f"it uses {expression.name}, which is no axis, size or scalar parameter")
            return node
        if isinstance(expression, tirx.IntImm | tirx.FloatImm):
            return graph.constant(expression.value, dtype)
        if isinstance(expression, tvm.ir.TensorLoad):
            indices = [graph.index(graph.poly(index)) for index in operands]
            return graph.node("access", dtype, [graph.true, *indices], expression.source)
        if f"tirx.{name}" == CHECKED_INDEX:
            index, size, wraps, message = operands
            return graph.node("check", dtype, [graph.true, index, size], (wraps.attr, message))
        if name == "call_pure_extern" and operands[0] in EXTERNS and dtype in ("float32", "float64"):
            return graph.node("extern", dtype, operands[1:], operands[0])
        if name == "likely":
            return operands[0]
        if (name := "Select" if name == "if_then_else" else name) not in FUNCTIONS:
            raise NoMatch(f"it calls {operands[0] if name.endswith('extern') else name}")
        return graph.make(name, dtype, operands)
