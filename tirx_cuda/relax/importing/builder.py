"""`Builder`: turns tensor expressions into the bindings of a Relax function."""

import contextlib
import dataclasses
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tvm
from tvm import relax, te, tirx

from ...nvgpu.statements import Expr, cast
from ...schedules.elementwise.expressions import dtype_of, name_of, nodes_of, tree_size
from ...walking import find
from ..dispatch import OPAQUE
from .scalars import bits_of, convert
from .symbols import Symbols, as_size, is_static
from .tensors import Formula, Indices, Shape, Stored, Tensor, filled, is_empty, ravel, unravel

Element = Callable[[Indices], Expr]
Result = TypeVar("Result")

_LARGEST_FORMULA = 100  # in nodes. A larger one is stored, which keeps the time of an import linear.
_CHEAP_CALLS = ("if_then_else", "isnan")


class Reducer(NamedTuple):
    name: str  # as `scatter_blocks` knows it
    reduce: Callable[..., Expr]
    identity: Callable[[str], Expr]


SUM = Reducer("add", te.sum, lambda dtype: convert(0, dtype))
PRODUCT = Reducer(
    "multiply", te.comm_reducer(lambda a, b: a * b, lambda ty: tirx.const(1, ty)), lambda dtype: convert(1, dtype)
)
MAXIMUM = Reducer("max", te.max, tirx.min_value)  # of integers only: see `scalars.order_key`


def int64s(values: Sequence[Expr]) -> list[Expr]:
    return [cast(value, "int64") for value in values]


class Builder:
    def __init__(self, symbols: Symbols, module: Any = None) -> None:
        self.symbols, self.module = symbols, module or relax.BlockBuilder()
        self.bindings: list[Any] = []
        self.analyzer = symbols.analyzer()  # while a stage is being defined, it knows the ranges of its indices
        self._values: dict[Any, Any] = {}  # the Relax value of each placeholder, by its operation
        self._shared: ChainMap[Any, Any] = ChainMap()
        # For each append to a cache, the cache's length and the positions, all of which were checked to be within it.
        self.appends: list[tuple[Expr, Tensor]] = []

    def bind(self, value: Any, name: str = "value") -> Any:
        value = self.module.normalize(value)
        self.bindings.append(relax.VarBinding(variable := relax.Var(name, value.ty), value))
        return variable

    def view(self, value: Any, shape: Shape, dtype: str, name: str = "view") -> Any:
        """The same memory as another tensor. Unlike a reshape, no pass fuses it, folds it or makes it a copy."""
        return self.bind(relax.op.memory.view(value, int64s(shape), dtype, 0), name)

    def keep(self, value: Any) -> None:
        """Pass a value to an impure call that does nothing, so that it is not removed as dead code."""
        self.bind(tvm.ir.Call(relax.ExternFunc("vm.builtin.copy"), [value], ty_args=[relax.AnyType()]), "kept")

    def tensor(self, value: Any) -> Tensor:
        """The tensor of a Relax variable or constant."""
        shape, dtype = tuple(map(as_size, value.ty.shape.values)), str(value.ty.dtype)
        if is_empty(shape):
            return filled(shape, convert(0, dtype))
        return Stored(shape, dtype, self.placeholder(value), tuple(range(len(shape))))

    def placeholder(self, value: Any) -> Any:
        """The te tensor through which kernels read a Relax value."""
        placeholder = te.placeholder(list(value.ty.shape.values), str(value.ty.dtype), "x")
        self._values[placeholder.op] = value
        return placeholder

    def once(self, key: Any, make: Callable[[], Result]) -> Result:
        """What several nodes derive from the same tensors, such as the layers from one mask, is made only once."""
        if key not in self._shared:
            self._shared[key] = make()
        result: Result = self._shared[key]
        return result

    @contextlib.contextmanager
    def branch(self) -> Iterator[list[Any]]:
        """Collect the bindings of one side of an `If`, which the code after it must not use."""
        outer = self.bindings, self._shared
        self.bindings, self._shared = [], self._shared.new_child()
        yield self.bindings
        self.bindings, self._shared = outer

    def value(self, tensor: Tensor) -> Any:
        """A Relax value that holds the elements in row-major order."""
        if is_empty(tensor.shape):  # TVM would fold a kernel to an empty constant, and cannot load most of those
            return self.bind(relax.op.builtin.alloc_tensor(relax.ShapeExpr(int64s(tensor.shape)), tensor.dtype, 0))
        if not isinstance(tensor, Stored):
            return self.once(
                tensor, lambda: self._call("positions", self.define("positions", tensor.shape, tensor.__getitem__))
            )
        value = self._values[tensor.source.op]
        if tensor.is_widened:
            key = value, tensor.axes, tensor.dtype
            return self.once(key, lambda: self.value(self.compute("cast", tensor.shape, tensor.__getitem__)))
        if list(tensor.axes) == sorted(tensor.axes):
            return value
        return self.once((value, tensor.axes), lambda: self.bind(relax.op.permute_dims(value, tensor.axes), "permuted"))

    def contiguous(self, tensor: Tensor) -> Tensor:
        return self.tensor(self.value(tensor))

    def compute(
        self, name: str, shape: Shape, element: Element, like: Sequence[Any] = (), *, is_fusable: bool = True
    ) -> Tensor:
        """One kernel. Its result is channels-last if one of the tensors that it is `like` is."""
        return self.emit(self.stage(name, shape, element, like), is_fusable=is_fusable)

    def emit(self, stage: Tensor, *, is_fusable: bool = True) -> Tensor:
        """Make a kernel of a stage and of the stages that it reads."""
        if not isinstance(stage, Stored) or stage.source.op in self._values:
            return stage
        value = self._call(stage.source.op.name, stage.source, is_fusable=is_fusable)
        return dataclasses.replace(stage, source=self.placeholder(value))

    def kernel(self, name: str, result: Any, first: Sequence[Any] = ()) -> Tensor:
        """A kernel from a te tensor that was written without `stage`. Its parameters start with the inputs `first`."""
        return self.tensor(self._call(name, result, first))

    def stage(self, name: str, shape: Shape, element: Element, like: Sequence[Any] = ()) -> Tensor:
        """A tensor inside the kernel that the next `compute` or `emit` makes."""
        layouts = (x for x in like if isinstance(x, Stored) and x.is_channels_last and x.ndim == len(shape))
        layout = next(layouts, None)
        axes = layout.axes if layout else tuple(range(len(shape)))
        stored_shape = [shape[axes.index(position)] for position in range(len(shape))]
        source = self.define(name, stored_shape, lambda at: element([at[position] for position in axes]))
        operation, dtype = source.op, str(source.dtype)
        if is_empty(shape):
            return filled(shape, convert(0, dtype))
        if not operation.input_tensors and not operation.reduce_axis and _is_cheap(operation.body[0]):
            value = self.analyzer.simplify(operation.body[0], 3)
            if tree_size(value) <= _LARGEST_FORMULA:
                return Formula(tuple(shape), dtype, tuple(operation.axis[position].var for position in axes), value)
        return Stored(tuple(shape), dtype, source, axes, layout is not None)

    def reduction(
        self,
        name: str,
        reducer: Reducer,
        shape: Shape,
        extents: Shape,
        term: Callable[[Indices, Indices], Expr],
        like: Sequence[Any] = (),
    ) -> Tensor:
        """A stage that reduces `term(indices, steps)` over all steps below the `extents`."""

        def element(at: Indices) -> Expr:
            axes = [te.reduce_axis(tuple(int64s((0, extent))), "k") for extent in extents]
            for axis, extent in zip(axes, extents, strict=True):
                self._bind_range(axis.var, extent)
            steps = [
                cast(0, "int64") if is_static(extent, 1) else axis.var
                for axis, extent in zip(axes, extents, strict=True)
            ]
            value = term(at, steps)
            if is_empty(extents):
                return reducer.identity(dtype_of(value))
            loops = [axis for axis, extent in zip(axes, extents, strict=True) if not is_static(extent, 1)]
            return reducer.reduce(value, loops) if loops else value

        return self.stage(name, shape, element, like)

    def define(self, name: str, shape: Shape, element: Element) -> Any:
        """The te tensor of an expression."""

        def body(*at: Any) -> Expr:
            self.analyzer = self.symbols.analyzer()
            for index, size in zip(at, shape, strict=True):
                self._bind_range(index, size)
            return element(at)

        return te.compute(int64s(shape), body, name=name)

    def _bind_range(self, index: Any, size: Expr) -> None:
        if not is_static(size, 0):
            self.analyzer.bind(index, tvm.ir.Range(*int64s((0, size))))

    def _call(self, name: str, result: Any, first: Sequence[Any] = (), *, is_fusable: bool = True) -> Any:
        func, arguments = self.function([result], first=first)
        func = func if is_fusable else func.with_attr(OPAQUE)
        return self.call(name, func, arguments, list(result.shape), str(result.dtype))

    def function(self, results: Sequence[Any], target: Any = None, first: Sequence[Any] = ()) -> tuple[Any, list[Any]]:
        """The `PrimFunc` that computes te tensors, and the arguments that it needs before them.

        The placeholder of a `target` comes between the two.
        """
        inputs, stages, waiting = {}, {}, [*first, *results]
        for tensor in waiting:
            if tensor.op in self._values:
                inputs[tensor.op] = tensor
            elif tensor.op not in stages:
                stages[tensor.op] = tensor
                waiting.extend(tensor.op.input_tensors)
        results = [*([] if target is None else [target]), *results]
        tensors = [*inputs.values(), *results]
        func = te.create_prim_func(tensors)
        # A size that is no parameter's extent by itself, as in `past + length`, has to be passed as a number.
        stated = {size for tensor in tensors[: None if target is None else -1] for size in tensor.shape}
        unstated = [variable for variable in self.symbols.variables if variable not in stated]
        used = set(find(tvm.ir.Var, [func.body, [tensor.shape for tensor in tensors]])) if unstated else set()
        if sizes := [variable for variable in unstated if variable in used]:
            func = te.create_prim_func([*inputs.values(), *sizes, *results])
        func = tvm.s_tir.renew_defs(func).without_attr("global_symbol")
        return func, [*(self._values[operation] for operation in inputs), *sizes]

    def call(self, name: str, func: Any, arguments: Sequence[Any], shape: Shape, dtype: str) -> Any:
        return self.call_with_outputs(name, func, arguments, [(shape, dtype)])[0]

    def call_with_outputs(
        self, name: str, func: Any, arguments: Sequence[Any], outputs: Sequence[tuple[Shape, str]]
    ) -> list[Any]:
        callee, types = (
            self.module.add_func(func, name),
            [relax.TensorType(int64s(shape), dtype) for shape, dtype in outputs],
        )
        ty = types[0] if len(types) == 1 else tvm.ir.TupleType(types)
        result = self.bind(tvm.ir.Call("relax.call_tir", [callee, relax.Tuple(list(arguments))], ty_args=[ty]), name)
        return [result] if len(types) == 1 else [self.bind(tvm.ir.TupleGetItem(result, at)) for at in range(len(types))]

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if x.dtype == dtype:
            return x
        if isinstance(x, Stored) and _is_exact(stored := str(x.source.dtype), x.dtype) and _is_exact(stored, dtype):
            return dataclasses.replace(x, dtype=dtype)
        return self.compute("cast", x.shape, lambda at: convert(x[at], dtype), [x])

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        if self.symbols.same_shape([1] * (len(shape) - x.ndim) + list(x.shape), shape):
            return self.reshape(x, shape)
        return self.compute("expand", shape, x.broadcast, [x])

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        order = [axis % x.ndim for axis in order]
        shape = tuple(x.shape[axis] for axis in order)
        if isinstance(x, Stored):
            permuted = dataclasses.replace(x, shape=shape, axes=tuple(x.axes[axis] for axis in order))
            # With three axes, this order is any transposed batch of matrices.
            return channels_last(permuted) if x.ndim > 3 and has_channels_last(permuted) else permuted
        return self.compute("permute", shape, lambda at: x[[at[order.index(axis)] for axis in range(x.ndim)]])

    def transpose(self, x: Tensor) -> Tensor:
        return self.permute(x, [*range(x.ndim - 2), -1, -2])

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """As in PyTorch, a permuted tensor is copied only if the axes that merge are not neighbours in memory."""
        if self.symbols.same_shape(x.shape, shape):
            return x
        if is_empty(shape) or is_empty(x.shape):
            return filled(shape, convert(0, x.dtype))
        groups = list(self._reshape_groups(x.shape, shape))
        if not isinstance(x, Stored):

            def element(at: Indices) -> Expr:
                source: dict[int, Expr] = {}
                for old, new in groups:
                    offset = ravel([at[axis] for axis in new], [shape[axis] for axis in new])
                    source |= zip(old, unravel(offset, [x.shape[axis] for axis in old]), strict=True)
                return x[[source.get(axis, 0) for axis in range(x.ndim)]]

            return self.compute("reshape", shape, element)
        in_memory = [axis for axis in sorted(range(x.ndim), key=x.axes.__getitem__) if not is_static(x.shape[axis], 1)]
        groups.sort(key=lambda group: [x.axes[axis] for axis in group[0]])
        if [axis for old, _ in groups for axis in old] != in_memory:
            return self.reshape(self.contiguous(x), shape)
        moved = iter([axis for _, new in groups for axis in new])
        order = [axis if is_static(size, 1) else next(moved) for axis, size in enumerate(shape)]
        value = self.bind(
            relax.op.reshape(self._values[x.source.op], int64s([shape[axis] for axis in order])), "reshaped"
        )
        reshaped = self.permute(
            self.cast(self.tensor(value), x.dtype), [order.index(axis) for axis in range(len(shape))]
        )
        return channels_last(reshaped) if x.is_channels_last and order != sorted(order) else reshaped

    def _reshape_groups(self, old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
        """The shortest runs of old and of new axes that hold the same elements. Axes of size 1 are in none."""
        old_axes, new_axes = (
            [axis for axis, size in enumerate(shape) if not is_static(size, 1)] for shape in (old, new)
        )
        while old_axes or new_axes:
            counts = ((i, j) for i in range(1, len(old_axes)) for j in range(1, len(new_axes)))
            matching = (
                (i, j)
                for i, j in counts
                if self.symbols.equal(
                    math.prod(old[axis] for axis in old_axes[:i]), math.prod(new[axis] for axis in new_axes[:j])
                )
            )
            i, j = next(matching, (len(old_axes), len(new_axes)))
            yield old_axes[:i], new_axes[:j]
            old_axes, new_axes = old_axes[i:], new_axes[j:]


def channels_last(x: Tensor) -> Tensor:
    """Mark the tensor's order in memory as one that elementwise operators, pooling and padding keep."""
    return dataclasses.replace(x, is_channels_last=True) if isinstance(x, Stored) else x


def has_channels_last(x: Tensor) -> bool:
    """True if the second axis is the last one in memory, and the others keep their order."""
    return isinstance(x, Stored) and x.axes == (0, x.ndim - 1, *range(1, x.ndim - 1))


def _is_exact(source: str, target: str) -> bool:
    """True if the target type has every value of the source type."""
    return bool(np.can_cast(source, target)) and (source == target or bits_of(source) < bits_of(target))


def _is_cheap(value: Expr) -> bool:
    return all(name_of(node) in _CHEAP_CALLS for node in nodes_of(value) if isinstance(node, tvm.ir.Call))
