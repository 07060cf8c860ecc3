"""Programs without matmuls, drawn from a seed, for the row kernels: as te with a drawn config, or as Relax.

Each step is computed by NumPy as it is drawn, and is dropped unless every right kernel must give just that result.
Only a last step, such as a softmax, may round. Where TVM's LLVM build means the same, it is compared too.
"""

import dataclasses
import math
import random
import warnings
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import tvm
from support.functions import aligned
from support.machines import SIMULATOR
from tvm import relax, te, tirx, topi

import tirx_cuda
from tirx_cuda.backend import targets
from tirx_cuda.backend.assertions import checked_index
from tirx_cuda.frontends.scheduling import decide
from tirx_cuda.schedules.core.registry import legal_configs, why_not
from tirx_cuda.schedules.rows import scatter_blocks

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "int32", "uint32", "int64")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
EXTENTS = (1, 2, 3, 4, 7, 8, 8, 12, 16, 16, 24, 33, 64, 72)
LONG_EXTENTS = (130, 256, 520, 1031, 2048, 4100)
MOST_ELEMENTS = 20_000
_MOST_SORTED_ROWS = 1000  # a config may give each row a whole CTA, which takes the simulator 0.1 s


@dataclass(eq=False)
class Value:
    array: np.ndarray
    tensor: object  # of te, which has the symbolic shape
    note: str = "input"
    compute: object = None
    inputs: tuple = ()
    tolerance: float = 0.0

    @property
    def dtype(self):
        return self.array.dtype.name

    @property
    def shape(self):
        return self.array.shape

    @property
    def wide(self):
        return self.array.astype(np.float64)

    def is_static(self, axis):
        return isinstance(self.tensor.shape[axis], tirx.IntImm)


@dataclass
class Program:
    random: random.Random
    numbers: np.random.Generator
    values: list = field(default_factory=list)
    llvm_agrees: bool = True

    def choose(self, *options):
        return self.random.choice(options)

    def chance(self, share):
        return self.random.random() < share

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def add(self, value):
        # LLVM's build does not round bfloat16, misreads float8, and leaves an empty sum unwritten. Its max keeps a NaN.
        is_awkward = value.dtype in ("bfloat16", *FLOAT8) or not value.array.size or not np.isfinite(value.wide).all()
        self.llvm_agrees &= not is_awkward
        self.values.append(value)
        return value

    def input(self, shape, symbolic_shape, dtype, low=-3, high=3):
        low = 0 if dtype in ("bool", "uint8", "uint32") else low
        array = np.asarray(self.numbers.integers(low, (1 if dtype == "bool" else high) + 1, shape)).astype(dtype)
        if dtype in FLOATS and array.size and self.chance(0.12):
            array.flat[self.numbers.integers(0, array.size, 2)] = self.choose(np.nan, np.inf, -np.inf)
        return self.add(Value(array, te.placeholder(symbolic_shape, dtype, f"x{len(self.values)}")))

    def apply(self, note, compute, result, *inputs, tolerance=0.0):
        tensor = compute(*(operand.tensor for operand in inputs))
        array = np.asarray(result).astype(str(tensor.dtype))
        is_too_large = (
            array.size > MOST_ELEMENTS
            or (np.abs(np.nan_to_num(array.astype("f8"), posinf=0, neginf=0)) > 1 << 22).any()
        )
        return None if is_too_large else self.add(Value(array, tensor, note, compute, inputs, tolerance))

    def partner(self, x):
        """Another value that broadcasts to it."""
        earlier = [
            operand
            for operand in self.values
            if operand is not x and operand.dtype == x.dtype and _broadcasts(operand, x)
        ]
        if earlier and self.chance(0.5):
            return self.choose(*earlier)
        first = self.choose(0, 0, self.random.randint(0, len(x.shape)))
        kept = [self.chance(0.8) for _ in x.shape]
        shapes = (
            [size if is_kept else 1 for size, is_kept in zip(shape, kept, strict=True)]
            for shape in (x.shape, x.tensor.shape)
        )
        return self.input(*(shape[first:] for shape in shapes), x.dtype)


def _broadcasts(small, large):
    pairs = zip(reversed(list(small.tensor.shape)), reversed(list(large.tensor.shape)), strict=False)
    return len(small.shape) <= len(large.shape) and all(
        str(a) == str(b) or getattr(a, "value", 0) == 1 for a, b in pairs
    )


def binary(p, x):
    if x.dtype == "bool":
        name, y = p.choose("logical_and", "logical_or"), p.partner(x)
        return p.apply(name, getattr(topi, name), getattr(np, name)(x.array, y.array), x, y)
    options = {"add": np.add, "multiply": np.multiply, "maximum": np.fmax, "minimum": np.fmin, "less": np.less}
    options |= {"bitwise_xor": np.bitwise_xor} if x.dtype in INTEGERS else {}
    name, y = p.choose(*options), p.partner(x)
    result = options[name](x.array, y.array)
    saturates = x.dtype in FLOAT8 and not np.isfinite(result.astype("f4")).all()
    return None if saturates else p.apply(name, getattr(topi, name), result, x, y)


def divide(p, x):
    if x.dtype not in ("int8", "int32", "int64"):
        return None
    y, name = p.partner(x), p.choose("floor_divide", "floor_mod")

    def compute(a, b):
        b = topi.broadcast_to(b, a.shape)
        function = tirx.floordiv if name == "floor_divide" else tirx.floormod
        return te.compute(
            a.shape, lambda *i: tirx.if_then_else(b[i] != 0, function(a[i], b[i]), tirx.const(9, x.dtype))
        )

    result = (np.floor_divide if name == "floor_divide" else np.mod)(x.array, y.array)
    return p.apply(name, compute, np.where(y.array != 0, result, 9), x, y)


def convert(p, x):
    dtype = p.choose(*FLOATS, *FLOATS, *INTEGERS, "bool", *FLOAT8)
    limits = (0, 1) if dtype == "bool" else (-400, 400) if dtype in FLOAT8 else (0 if "u" in dtype else -128, 127)
    if dtype not in FLOATS and "float" in x.dtype + dtype and not ((x.wide >= limits[0]) & (x.wide <= limits[1])).all():
        return None
    p.llvm_agrees &= x.dtype != "bool"  # it makes -1 of a true
    return p.apply(
        f"cast to {dtype}", lambda t: topi.cast(t, dtype), x.array.astype("f4") if "float" in dtype else x.array, x
    )


def triangle(p, x):
    if len(x.shape) < 2:
        return None
    y = p.partner(x)

    def compute(a, b):
        b = topi.broadcast_to(b, a.shape)
        return te.compute(a.shape, lambda *i: tirx.if_then_else(i[-1] <= i[-2] + 1, a[i], b[i]))

    return p.apply("triangle", compute, np.where(np.tri(*x.shape[-2:], 1, bool), x.array, y.array), x, y)


def transpose(p, x):
    order = p.random.sample(range(len(x.shape)), len(x.shape))
    return p.apply(f"transpose {order}", lambda t: topi.transpose(t, order), x.array.transpose(order), x)


def reshape(p, x):
    axis, factor = p.axis(x), p.choose(2, 3, 4, 8)
    if x.is_static(axis) and x.shape[axis] % factor == 0 and len(x.shape) < 5:

        def shape(sizes):
            return [*sizes[:axis], sizes[axis] // factor, factor, *sizes[axis + 1 :]]
    else:

        def shape(sizes):
            return [*sizes[:axis], math.prod(sizes[axis : axis + 2]), *sizes[axis + 2 :]]

    if not x.array.size and all(map(x.is_static, range(len(x.shape)))):  # TOPI would divide by zero
        return None
    return p.apply("reshape", lambda t: topi.reshape(t, shape(list(t.shape))), x.array.reshape(shape(x.shape)), x)


def _along(t, axis, extent, element):
    """`element(index, read)` for each place along the axis, where `read` takes an index along that axis."""
    shape = [*t.shape[:axis], extent, *t.shape[axis + 1 :]]
    return te.compute(shape, lambda *i: element(i[axis], lambda j, of=t: of[(*i[:axis], j, *i[axis + 1 :])]))


def cut(p, x):
    axis, start, step = p.axis(x), p.choose(0, 1, 2, 8), p.choose(1, 1, 2, 3)
    if x.shape[axis] < start:
        return None

    def compute(t):
        return _along(t, axis, (t.shape[axis] - start + step - 1) // step, lambda i, read: read(start + i * step))

    return p.apply(
        f"slice {start}::{step} of {axis}", compute, x.array.take(range(start, x.shape[axis], step), axis), x
    )


def flip(p, x):
    axis = p.axis(x)
    return p.apply(f"flip {axis}", lambda t: topi.flip(t, axis), np.flip(x.array, axis), x)


def repeat(p, x):
    axis = p.axis(x)
    return p.apply(f"repeat {axis}", lambda t: topi.repeat(t, 2, axis), x.array.repeat(2, axis), x)


def concatenate(p, x):
    axis, size = p.axis(x), p.choose(0, 1, 5, 8, 16)
    shapes = ([*shape[:axis], size, *shape[axis + 1 :]] for shape in (x.shape, x.tensor.shape))
    parts = p.random.sample([x, x if p.chance(0.2) else p.input(*shapes, x.dtype)], 2)

    def compute(a, b):
        first = a.shape[axis]
        return _along(
            a, axis, first + b.shape[axis], lambda i, read: tirx.if_then_else(i < first, read(i), read(i - first, b))
        )

    return p.apply(f"concatenate {axis}", compute, np.concatenate([operand.array for operand in parts], axis), *parts)


def pad(p, x):
    before, after = ([p.choose(0, 0, 1, 8) for _ in x.shape] for _ in range(2))
    result = np.pad(x.array, list(zip(before, after, strict=True)), constant_values=1)
    return p.apply("pad", lambda t: topi.nn.pad(t, before, after, tirx.const(1, x.dtype)), result, x)


def take(p, x):
    axis, count, is_checked = p.axis(x), p.choose(1, 5, 8, 16), p.chance(0.5)
    if not (size := x.shape[axis]):
        return None
    indices = p.input([count], [count], p.choose("int32", "int64"), -size, size - 1 + 2 * (not is_checked))

    def compute(t, chosen):
        if not is_checked:
            return topi.take(t, chosen, axis, mode="clip")
        length = t.shape[axis].astype("int64")
        return _along(
            t, axis, count, lambda i, read: read(checked_index(chosen[i].astype("int64"), length, "bad", wraps=True))
        )

    return p.apply(
        f"take {axis}", compute, x.array.take(indices.array, axis, mode="wrap" if is_checked else "clip"), x, indices
    )


def _sums_exactly(p, x, axes):
    magnitude = np.abs(np.nan_to_num(x.wide, posinf=0, neginf=0)).sum(axes).max(initial=0)
    p.llvm_agrees &= x.dtype != "float16" or magnitude <= 2048
    return magnitude < (200 if x.dtype in FLOAT8 else 1 << 22)


def reduce(p, x):
    axes = tuple(sorted(p.random.sample(range(len(x.shape)), p.choose(1, 1, p.random.randint(1, len(x.shape))))))
    name = p.choose("any", "all") if x.dtype == "bool" else p.choose("sum", "sum", "max", "min")
    keepdims, options = p.chance(0.7), {}
    if name == "sum":
        if not _sums_exactly(p, x, axes):
            return None
        result = x.wide.sum(axes, keepdims=keepdims) if "float" in x.dtype else x.array.sum(axes, keepdims=keepdims)
    else:
        if name in ("max", "min"):
            limits = ml_dtypes.finfo(x.dtype) if "float" in x.dtype else np.iinfo(x.dtype)
            options["initial"] = limits.min if name == "max" else limits.max
        ufunc = {"any": np.logical_or, "all": np.logical_and, "max": np.fmax, "min": np.fmin}[name]
        result = ufunc.reduce(x.array, axes, keepdims=keepdims, **options)
    total = p.apply(f"{name} {axes}", lambda t: getattr(topi, name)(t, list(axes), keepdims), result, x)
    if total and keepdims and x.dtype not in ("bool", *FLOAT8) and p.chance(0.6):
        return p.apply("add", topi.add, x.array + total.array, x, total)
    return total


def argmax(p, x):
    axis, name, last = p.axis(x), p.choose("argmax", "argmin"), p.chance(0.3)
    if x.dtype not in (*FLOATS, "int32", "int64") or not x.shape[axis] or np.isinf(x.wide).any():
        return None
    found = getattr(np, name)(np.flip(x.wide, axis) if last else x.wide, axis)
    result = x.shape[axis] - 1 - found if last else found
    return p.apply(f"{name} {axis}", lambda t: getattr(topi, name)(t, axis, select_last_index=last), result, x)


def cumsum(p, x):
    axis, exclusive, is_topi = p.axis(x), p.chance(0.3), p.chance(0.5)
    if x.dtype == "bool" or not _sums_exactly(p, x, axis):
        return None
    sums = np.cumsum(x.wide if "float" in x.dtype else x.array, axis)
    if exclusive:
        sums = np.insert(sums, 0, 0, axis).take(range(x.shape[axis]), axis)

    def compute(t):
        if is_topi:
            return topi.cumsum(t, axis, exclusive=exclusive)
        k, zero = te.reduce_axis((0, t.shape[axis])), tirx.const(0, x.dtype)
        return _along(
            t,
            axis,
            t.shape[axis],
            lambda i, read: te.sum(tirx.if_then_else(k < i if exclusive else k <= i, read(k), zero), k),
        )

    p.llvm_agrees &= is_topi or x.shape[axis] < 600
    if is_topi and not x.array.size:  # TOPI would divide by zero
        return None
    return p.apply(f"cumsum {axis}", compute, sums, x)


def window(p, x):
    """A depthwise convolution along one axis, whose weights vary along another."""
    axis, channel, taps, stride = p.axis(x), p.axis(x), p.choose(2, 3, 5), p.choose(1, 1, 2)
    if axis == channel or x.dtype not in (*FLOATS, "int32") or not np.abs(x.wide).max(initial=0) < 100:
        return None
    weights = p.input([x.shape[channel], taps], [x.tensor.shape[channel], taps], x.dtype)
    margins = [(taps // 2 * (other == axis), taps * (other == axis)) for other in range(len(x.shape))]
    padded, places = np.pad(x.wide, margins), np.arange(0, x.shape[axis], stride)
    shape = [-1 if other == channel else 1 for other in range(len(x.shape))]
    result = sum(padded.take(places + tap, axis) * weights.wide[:, tap].reshape(shape) for tap in range(taps))

    def compute(t, w):
        t, k = topi.nn.pad(t, *zip(*margins, strict=True), tirx.const(0, x.dtype)), te.reduce_axis((0, taps))
        sizes = [*t.shape[:axis], (t.shape[axis] - taps // 2 - taps + stride - 1) // stride, *t.shape[axis + 1 :]]
        return te.compute(
            sizes, lambda *i: te.sum(t[(*i[:axis], i[axis] * stride + k, *i[axis + 1 :])] * w[i[channel], k], k)
        )

    return p.apply(f"window {axis}", compute, result, x, weights) if np.isfinite(weights.wide).all() else None


def normalize(p, x):
    """A softmax or an RMSNorm, which rounds."""
    axis = p.axis(x)
    if x.dtype not in FLOATS[:3] or np.isinf(x.wide).any() or np.abs(np.nan_to_num(x.wide)).max(initial=0) > 30:
        return None
    tolerance = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 1e-5}[x.dtype]
    if p.chance(0.5):
        result = np.exp(x.wide) / np.exp(x.wide).sum(axis, keepdims=True)
        return p.apply(
            f"softmax {axis}",
            lambda t: topi.nn.softmax(t.astype("float32"), axis).astype(x.dtype),
            result,
            x,
            tolerance=tolerance,
        )

    def compute(t):
        t = t.astype("float32")
        return (t * topi.rsqrt(topi.sum(t * t, axis, True) + 0.5)).astype(x.dtype)

    return p.apply(
        f"norm {axis}", compute, x.wide / np.sqrt((x.wide**2).sum(axis, keepdims=True) + 0.5), x, tolerance=tolerance
    )


MOVES = (transpose, transpose, reshape, reshape, cut, flip, repeat, concatenate, pad, take)
STEPS = (binary, binary, binary, divide, convert, convert, triangle, *MOVES)
COLLECTIVES = (reduce, reduce, reduce, reduce, argmax, cumsum, cumsum, window)


def _start(seed, dtypes):
    """A program, and its first input. Some extents are symbolic."""
    p = Program(random.Random(seed), np.random.default_rng(seed))
    shape = [p.choose(*EXTENTS) for _ in range(p.choose(1, 2, 2, 2, 3, 3, 4))]
    if p.chance(0.4):
        shape[p.random.randrange(len(shape))] = p.choose(*LONG_EXTENTS)
    while math.prod(shape) > MOST_ELEMENTS:
        shape[shape.index(sorted(shape)[-2])] //= 2
    if p.chance(0.06):
        shape[p.random.randrange(len(shape))] = 0
    share = p.choose(0, 0, 0.3, 0.6)
    symbolic = [
        tirx.Var(f"n{axis}", "int64") if p.chance(share) else tirx.const(size, "int64")
        for axis, size in enumerate(shape)
    ]
    return p, p.input(shape, symbolic, p.choose(*dtypes))


def draw(seed, steps, collectives):
    """The program and its outputs. It has up to so many steps, and so many reductions or scans among them."""
    p, x = _start(seed, (*FLOATS, *FLOATS[:3], *INTEGERS, "bool", FLOAT8[0]))
    plan = [p.choose(*STEPS) for _ in range(p.random.randint(0, steps))]
    for _ in range(p.random.randint(0, collectives)):
        plan.insert(p.random.randint(0, len(plan)), p.choose(*COLLECTIVES))
    with np.errstate(all="ignore"):
        for step in [*plan, *[normalize] * p.chance(0.2)]:
            x = (x.shape and step(p, x)) or x
        x = x if x.compute else p.apply("copy", topi.identity, x.array, x)
    computed = [value for value in _needed(p, [x]) if value.compute]
    return p, list(dict.fromkeys([*p.random.sample(computed, min(len(computed), p.choose(0, 0, 0, 1, 2))), x]))


def _needed(p, outputs):
    needed = set(outputs)
    for value in reversed(p.values):
        needed |= set(value.inputs) if value in needed else set()
    return [value for value in p.values if value in needed]


def _inputs(p, outputs):
    return [value for value in _needed(p, outputs) if not value.compute]


def _story(p, outputs):
    return " > ".join(
        f"{operand.note} {operand.dtype}{list(operand.tensor.shape)}={list(operand.shape)}"
        for operand in _needed(p, outputs)
    )


def _compare(outputs, actual, story):
    for value, array in zip(outputs, actual, strict=True):
        assert array.shape == value.shape, story
        ours = array.astype(np.float64)
        np.testing.assert_allclose(ours, value.wide, rtol=value.tolerance, atol=value.tolerance * 1e-4, err_msg=story)


def _drawn_config(p, problem, chip):
    """None, one of the candidates, or a legal variation of one."""
    if p.chance(0.3) or problem.is_empty or problem.usual_multiples():
        return None
    config = p.choose(*legal_configs(problem, chip))
    options = {"items": (1, 2, 3), "cluster": (1, 2, 3), "split": (True,), "threads_per_row": (1, 4, 32, 96)}
    options |= {"rows_per_cta": (1, 2, 32, 64), "threads": (32, 64), "positions": (2, 3), "tile_in": (8, 32)}
    for _ in range(p.choose(0, 2, 6)):
        name = p.choose(*options)
        if name in vars(config):
            other = dataclasses.replace(config, **{name: p.choose(*options[name])})
            config = config if why_not(problem, other, chip) else other
    return config


def _run(p, machine, func, inputs, outputs, story):
    """Returns False if no row kernel takes the function."""
    chosen = targets.resolve(machine.target(p.choose("h100", "h100", "b200", "a100", "rtx5090")))
    if (found := decide(func, "main", chosen).match) is None:
        return False
    config = _drawn_config(p, found.problem, targets.chip_of(chosen))
    results = [aligned(np.full(operand.shape, 99, np.float32).astype(operand.dtype)) for operand in outputs]
    with warnings.catch_warnings(action="ignore", category=tirx_cuda.SlowCodeWarning):  # a drawn config may spill
        kernel = tirx_cuda.compile(func, chosen, config)
    machine.run(kernel, *(aligned(operand.array) for operand in inputs), *results, seed=p.random.randrange(100))
    _compare(outputs, results, f"{story} with {config} on {chosen.attrs['arch']}")
    return True


def check_te(seed, machine=SIMULATOR):
    p, outputs = draw(seed, steps=5, collectives=2)
    inputs, story = _inputs(p, outputs), _story(p, outputs)
    func = te.create_prim_func([operand.tensor for operand in (*inputs, *outputs)])
    is_taken = _run(p, machine, func, inputs, outputs, story)
    if is_taken and p.llvm_agrees:
        expected = [tvm.runtime.empty(operand.shape, operand.dtype) for operand in outputs]
        try:
            llvm = tvm.compile(func, tvm.target.Target({"kind": "llvm", "opt-level": 0}))
        except tvm.error.InternalError:  # TVM's own passes fail on a few scans, which leaves the check against NumPy
            return is_taken
        llvm(*(tvm.runtime.tensor(np.array(operand.array, order="C")) for operand in inputs), *expected)
        _compare(outputs, [operand.numpy() for operand in expected], f"{story} by LLVM")
    return is_taken


def check_relax(seed, machine=SIMULATOR):
    """It needs a GPU, which may be the simulated one."""
    p, outputs = draw(seed, steps=9, collectives=3)
    builder, inputs = relax.BlockBuilder(), _inputs(p, outputs)
    shapes = ([size.astype("int64") for size in value.tensor.shape] for value in inputs)
    variables = {
        value: relax.Var("x", relax.TensorType(shape, value.dtype)) for value, shape in zip(inputs, shapes, strict=True)
    }
    with builder.function("main", list(variables.values())):
        with builder.dataflow():
            for value in filter(lambda value: value.compute, _needed(p, outputs)):
                variables[value] = builder.emit_te(value.compute, *(variables[operand] for operand in value.inputs))
            result = builder.emit_output(relax.Tuple([variables[operand] for operand in outputs]))
        builder.emit_func_output(result)
    with warnings.catch_warnings(action="ignore", category=tirx_cuda.FallbackWarning):
        executable = tvm.compile(builder.get(), tvm.target.Target(machine.target("h100")), relax_pipeline="tirx_cuda")
    arguments = (tvm.runtime.tensor(np.array(operand.array, order="C"), tvm.cuda()) for operand in inputs)
    actual = relax.VirtualMachine(executable, tvm.cuda())["main"](*arguments)
    _compare(outputs, [operand.numpy() for operand in actual], _story(p, outputs))


def check_sort(seed, machine=SIMULATOR):
    p, x = _start(seed, (*FLOATS, *INTEGERS, "bool", *FLOAT8))
    if x.dtype in FLOATS and p.chance(0.7):
        x.array[...] = np.where(np.isfinite(x.wide), p.numbers.standard_normal(x.shape) * (x.wide != 0), x.wide)
    axis, is_ascending = p.choose(p.axis(x), int(np.argmax(x.shape))), p.chance(0.5)
    if math.prod(x.shape) > _MOST_SORTED_ROWS * x.shape[axis]:
        axis = int(np.argmax(x.shape))
    k = min(x.shape[axis], p.choose(0, 0, 1, 8, 50, 300))
    keys = np.where(np.isnan(x.wide), np.inf, np.clip(x.wide, -1e30, 1e30))
    order = np.argsort(keys if is_ascending else -keys, axis, "stable").take(range(k or x.shape[axis]), axis)
    kind, index_dtype = p.choose("both", "values", "indices"), p.choose("int32", "int64")
    if k or (kind == "both" and x.is_static(axis)):
        tensors = topi.topk(x.tensor, k, axis, kind, is_ascending, index_dtype)
    elif kind == "values":
        tensors = topi.sort(x.tensor, axis, is_ascending)
    else:
        kind, tensors = "indices", topi.argsort(x.tensor, axis=axis, is_ascend=is_ascending, dtype=index_dtype)
    arrays = [np.take_along_axis(x.array, order, axis)] * (kind != "indices") + [order.astype(index_dtype)] * (
        kind != "values"
    )
    outputs = list(map(Value, arrays, tensors if kind == "both" else [tensors]))
    func = te.create_prim_func([operand.tensor for operand in (x, *outputs)])
    assert _run(p, machine, func, [x], outputs, f"{_story(p, [x])}, the first {k} along {axis}")


def check_scatter(seed, machine=SIMULATOR):
    p, updates = _start(seed, ("float32", "float64", "int32", "int64"))
    name = p.choose("add", "add", "multiply", *["max"] * ("int" in updates.dtype))
    axis, size, is_by_row = p.axis(updates), p.choose(1, 5, 64, 300), p.chance(0.5)
    shapes = [[*shape[:axis], size, *shape[axis + 1 :]] for shape in (updates.shape, updates.tensor.shape)]
    if math.prod(shapes[0]) > 10 * MOST_ELEMENTS:
        return
    if name == "multiply":
        updates.array[...] = np.where(updates.wide < 0, -1, 1)
    start = p.input(*shapes, updates.dtype)
    kept = slice(axis, axis + 1) if is_by_row else slice(None)
    indices = p.input(updates.shape[kept], list(updates.tensor.shape)[kept], "int64", 0, size - 1)

    def update(*i):
        return scatter_blocks.update(
            name, [*i[:axis], indices.tensor[i[kept]].asobject(), *i[axis + 1 :]], updates.tensor[i].asobject()
        )

    places, result = list(np.indices(updates.shape)), start.array.copy()
    places[axis] = indices.array[tuple(places[kept])]
    with np.errstate(all="ignore"):
        {"add": np.add, "multiply": np.multiply, "max": np.maximum}[name].at(result, tuple(places), updates.array)
    inputs, out = [updates, start, indices], Value(result, topi.identity(start.tensor))
    func = te.create_prim_func(
        [*(operand.tensor for operand in (*inputs, out)), te.compute(updates.tensor.shape, update)]
    )
    assert _run(
        p,
        machine,
        scatter_blocks.with_updates_applied(func),
        inputs,
        [out],
        f"{_story(p, inputs)}, {name} along {axis}",
    )
