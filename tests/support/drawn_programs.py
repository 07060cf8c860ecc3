"""Whole programs around matmuls, drawn from a seed, and compared with TVM's LLVM build: as te, or as Relax.

Each value carries a bound on its size, and on how far two right builds may differ in it. Most differ by nothing. Only
those feed a comparison or a sum, where a last bit would change the whole result.
"""

import random
import warnings
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
import tvm
from support.functions import aligned
from support.machines import SIMULATOR
from tvm import relax, te, tirx, topi

import tirx_cuda

E4M3 = "float8_e4m3fn"
FLOATS = ("float16", "bfloat16", "float32")
NAMES = ("x", "batch size", "größe", "*/ x /*", "float", "max", "1st", 'a"b', "threadIdx", "layer-0")
# Up to here a type has every integer.
WHOLE = {"float16": 2048, "bfloat16": 256, "float32": 1 << 24, E4M3: 16, "int8": 127, "uint8": 255, "int32": 1 << 30}


@dataclass(frozen=True, eq=False)
class Value:
    shape: tuple  # of integers, and "?" for the symbolic size
    dtype: str
    bound: float
    error: float = 0.0
    is_whole: bool = True
    compute: object = None  # of te tensors. An input has none.
    inputs: tuple = ()
    note: str = "input"


@dataclass
class Program:
    random: random.Random
    size: int  # what "?" is at the call
    values: list = field(default_factory=list)
    is_for_llvm: bool = False

    def stored(self, dtype):
        """LLVM's build reads a float8 zero as 2**-7. Every float8 value here is exact, so float16 can stand in."""
        return "float16" if self.is_for_llvm and dtype == E4M3 else dtype

    def constant(self, number, dtype):
        """LLVM's build computes bfloat16 in float32, and forgets to round a constant first."""
        return tirx.const(float(np.dtype(dtype).type(number)) if self.is_for_llvm else number, dtype)

    def choose(self, *options):
        return self.random.choice(options)

    def name(self):
        """Most programs have plain names, so that a fault with names hides no other."""
        drawn = self.choose(*NAMES)
        return drawn if self.size == 8 else "x"

    def extent(self, size):
        return self.size if size == "?" else size

    def add(self, value):
        self.values.append(value)
        return value

    def input(self, shape, dtype, *, tenths=False):
        return self.add(Value(tuple(shape), dtype, 1, is_whole=not tenths))

    def apply(self, note, compute, inputs, *, shape=None, dtype=None, bound, error=0.0, is_whole=True, rounds=True):
        dtype, is_whole = dtype or inputs[0].dtype, is_whole and all(source.is_whole for source in inputs)
        if rounds and "float" in dtype and not (is_whole and bound <= WHOLE[dtype]):
            error += bound * max(2.0**-20, float(ml_dtypes.finfo(dtype).eps))
        shape = inputs[0].shape if shape is None else tuple(shape)
        return self.add(Value(shape, dtype, bound, error, is_whole, compute, tuple(inputs), note))

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        facts = {"dtype": dtype, "bound": x.bound, "error": x.error}
        return self.apply(f"cast to {dtype}", lambda t: topi.cast(t, self.stored(dtype)), [x], **facts)

    def turned(self, x):
        order = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
        shape = [x.shape[axis] for axis in order]
        return self.apply(
            "transpose",
            lambda t: topi.transpose(t, order),
            [x],
            shape=shape,
            bound=x.bound,
            error=x.error,
            rounds=False,
        )

    def operand(self, shape, dtype):
        kind = self.choose(*["plain"] * 9, *["turned"] * 5, "reshaped", "sum", "mean")
        if kind == "turned":
            return self.turned(self.input((*shape[:-2], shape[-1], shape[-2]), dtype))
        if kind == "reshaped" and shape[-1] != "?" and shape[-1] % 2 == 0:
            halves = self.input((*shape[:-1], 2, shape[-1] // 2), dtype)
            return self.apply(
                kind, lambda t: topi.reshape(t, (*t.shape[:-2], shape[-1])), [halves], shape=shape, bound=1
            )
        if kind in ("sum", "mean") and dtype in FLOATS:
            total = self.apply("sum", lambda t: topi.sum(t, -1), [self.input((*shape, 2), dtype)], shape=shape, bound=2)
            return total if kind == "sum" else self.apply(kind, lambda t: t / tirx.const(0.5, dtype), [total], bound=4)
        return self.input(shape, dtype)

    def matmul(self, a, b):
        bound = a.bound * b.bound * self.extent(a.shape[-1])
        fitting = [candidate for candidate in (a.dtype, "float32") if candidate in FLOATS and bound <= WHOLE[candidate]]
        dtype = self.choose(*fitting) if fitting else "int32"
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

        def compute(x, y):
            k = te.reduce_axis((0, x.shape[-1]))

            def at(t, outer, *inner):
                own = outer[len(outer) + 2 - len(t.shape) :]
                return t[
                    (*(0 if int(size) == 1 else index for index, size in zip(own, t.shape, strict=False)), *inner)
                ].astype(dtype)

            shape = (*batch, x.shape[-2], y.shape[-1])
            return te.compute(shape, lambda *i: te.sum(at(x, i[:-2], i[-2], k) * at(y, i[:-2], k, i[-1]), axis=k))

        return self.apply("matmul", compute, [a, b], shape=(*batch, a.shape[-2], b.shape[-1]), dtype=dtype, bound=bound)

    def partner(self, x):
        """An earlier value, or a new input that is broadcast to it, and perhaps read backwards."""
        earlier = [node for node in self.values if (node.shape, node.dtype) == (x.shape, x.dtype)]
        if self.random.random() < 0.35:
            return self.choose(*earlier)
        y = self.input(self.choose(x.shape, x.shape[-1:], (*x.shape[-2:-1], 1), (1,)), x.dtype)
        return self.apply("flip", lambda t: topi.flip(t, -1), [y], bound=1) if self.random.random() < 0.15 else y

    def elementwise(self, note, function, inputs, **facts):
        def compute(*tensors):
            return te.compute(tensors[0].shape, lambda *i: function(*(t[i].asobject() for t in tensors)))

        return self.apply(note, compute, inputs, **facts)

    def step(self, x):
        kinds = [binary, binary, binary, convert, scale, activate, reuse, compare_constant, compare, wrap, float8, twin]
        return self.choose(*kinds, *[reshape, reduce, chain][: 3 * (self.random.random() < 0.3)])(self, x) or x


def binary(p, x):
    y, name = p.partner(x), p.choose("add", "subtract", "multiply", "maximum")
    bound, error = x.bound + y.bound, x.error + y.error
    if name == "multiply":
        bound, error = x.bound * y.bound, x.error * (y.bound + y.error) + y.error * x.bound
    return bound < 3e4 and p.apply(name, getattr(topi, name), [x, y], bound=bound, error=error)


def convert(p, x):
    return x.bound < 3e4 and p.cast(x, p.choose(*FLOATS))


def scale(p, x):
    factor = p.choose(0.1, -0.7, 2.0, -1.0)
    facts = {"bound": x.bound * abs(factor), "error": x.error * abs(factor), "is_whole": factor % 1 == 0}
    return (
        x.dtype in FLOATS
        and x.bound < 1e4
        and p.elementwise("scale", lambda v: v * p.constant(factor, x.dtype), [x], **facts)
    )


def activate(p, x):
    function = p.choose(tirx.sigmoid, tirx.tanh, lambda v: 0.5 + 0.5 * tirx.erf(v), lambda v: tirx.exp(-tirx.abs(v)))
    x = p.cast(x, "float32")
    return p.elementwise("activation", function, [x], bound=1, error=x.error + 1e-5, is_whole=False)


def reuse(p, x):
    """Each step uses the last one twice."""
    x = p.cast(x, "float32")
    for _ in range(p.choose(1, 3, 24)):
        x = p.elementwise("reuse", lambda v: tirx.max(v, -v), [x], bound=x.bound, error=x.error, rounds=False)
    return x


def compare_constant(p, x):
    """An input, or a product of inputs, meets a constant that its type does not have."""
    dtype, constant, factor = p.choose("float16", "bfloat16"), p.choose(0.1, 0.2, 0.3), p.choose(1.0, 1.0, 3.0)
    relation = p.choose(tirx.EQ, tirx.LE, tirx.GE)
    y = p.input(x.shape, dtype, tenths=True)

    def product(v):
        """LLVM's build keeps a bfloat16 intermediate in float32, so for it this rounds to even by hand."""
        if not (p.is_for_llvm and dtype == "bfloat16"):
            return v * tirx.const(factor, dtype)
        bits = tirx.reinterpret("int32", v.astype("float32") * factor)
        return tirx.reinterpret("float32", (bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFF).astype(dtype)

    if factor != 1:
        y = p.elementwise("product", product, [y], bound=1, rounds=False)

    def pick(v, w):
        select = tirx.if_then_else if relation is tirx.LE else tirx.Select
        return select(relation(w, p.constant(constant, dtype)), v, tirx.const(0, x.dtype))

    picked = p.elementwise("compare with a constant", pick, [x, y], bound=x.bound, error=x.error, rounds=False)
    p.values[-1] = replace(picked, is_whole=x.is_whole)
    return p.values[-1]


def compare(p, x):
    y = p.partner(x)
    if not (x.error or y.error):
        mask = p.apply("greater", topi.greater, [x, y], dtype="bool", bound=1)
        return mask if p.random.random() < 0.5 else p.cast(mask, x.dtype)
    return None


def wrap(p, x):
    if x.error or not x.is_whole or x.bound > 127:
        return None
    dtype, name = p.choose("int8", "int8", "uint8"), p.choose("add", "subtract", "multiply")
    narrow = p.cast(p.cast(x, "int32"), dtype)
    large = p.elementwise("hundreds", lambda v: v * tirx.const(100, dtype), [p.input(x.shape, dtype)], bound=255)
    wrapped = p.apply(
        name, getattr(topi, name), [p.apply("add", topi.add, [narrow, large], bound=255), large], bound=255
    )
    return p.cast(wrapped, p.choose("int32", "float32"))


def float8(p, x):
    if x.error or not x.is_whole or x.dtype not in FLOATS:
        return None
    if x.bound <= 16 and p.random.random() < 0.5:
        return p.cast(p.cast(x, "float32"), E4M3)
    y = p.input(x.shape, E4M3)
    square = p.cast(p.apply("float8 product", topi.multiply, [y, y], bound=1), "float32")
    return p.apply("add", topi.add, [p.cast(x, "float32"), square], bound=x.bound + 1)


def twin(p, x):
    """Another product of the same A."""
    first = next(node for node in p.values if node.note == "matmul")
    if first.shape != x.shape or first.bound * x.bound > 3e4:
        return None
    a, b = first.inputs
    other = p.cast(p.matmul(a, p.operand(b.shape, b.dtype)), x.dtype)
    bound, error = x.bound * other.bound, x.error * (other.bound + other.error) + other.error * x.bound
    return bound < 3e4 and p.apply("gate", topi.multiply, [x, other], bound=bound, error=error)


def reshape(p, x):
    return p.turned(x)


def reduce(p, x):
    if x.error or not x.is_whole:
        return None
    x, shape = p.cast(x, "float32"), (*x.shape[:-1], 1)
    bound = x.bound * p.extent(x.shape[-1])
    return p.apply("row sum", lambda t: topi.sum(t, -1, keepdims=True), [x], shape=shape, bound=bound)


def chain(p, x):
    if x.error or not x.is_whole or x.bound > 64:
        return None
    x = p.cast(x, "float16")
    return p.matmul(x, p.operand((x.shape[-1], p.choose(8, 24)), "float16"))


def draw(seed):
    """The program, and its last value."""
    generator = random.Random(seed)
    p = Program(generator, generator.choice((1, 5, 8, 19)))
    extents = [p.choose(1, 3, 8, 16, 24), p.choose(1, 7, 8, 16, 40), p.choose(3, 8, 16, 32)]
    if generator.random() < 0.35:
        extents[generator.randrange(3)] = "?"
    (m, n, k), dtype = extents, p.choose("float16", "float16", "float16", "bfloat16", "int8", E4M3)
    of_a, of_b = p.choose(*[((), ())] * 5, ((2,), (2,)), ((2,), ()), ((2, 3), (3,)), ((2, 1), (1, 2)))
    a = p.operand((*of_a, m, k), dtype)
    x = p.matmul(a, p.turned(a) if generator.random() < 0.2 else p.operand((*of_b, k, n), dtype))
    for _ in range(p.choose(0, 1, 1, 2, 3, 5)):
        x = p.step(x) if x.dtype not in ("bool", E4M3) else x
    return p, x


def _needed(p, outputs):
    needed = set(outputs)
    for value in reversed(p.values):
        needed |= set(value.inputs) if value in needed else set()
    return [value for value in p.values if value in needed]


def _data(p, value, seed):
    generator, shape = np.random.default_rng(seed), [p.extent(size) for size in value.shape]
    low = 0 if value.dtype == "uint8" else -1
    numbers = generator.integers(low, 2, shape) if value.is_whole else generator.integers(0, 4, shape) / 10
    return aligned(numbers.astype(np.float32).astype(p.stored(value.dtype)))


def _compare(p, value, actual, expected):
    story = " > ".join(f"{node.note} {node.dtype}{list(node.shape)}" for node in _needed(p, [value]))
    as_float = (np.asarray(array).astype(np.float32).astype(np.float64) for array in (actual, expected))
    np.testing.assert_allclose(*as_float, rtol=0, atol=2 * value.error, err_msg=story)


def _function(p, last):
    size, tensors = te.var(p.name(), p.choose("int32", "int64")), {}
    for value in _needed(p, [last]):
        if value.compute:
            tensors[value] = value.compute(*(tensors[source] for source in value.inputs))
        else:
            shape = [size if dim == "?" else tirx.const(dim, size.ty.dtype) for dim in value.shape]
            tensors[value] = te.placeholder(shape, p.stored(value.dtype), p.name())
    return te.create_prim_func([tensors[node] for node in (*_inputs(p, [last]), last)])


def _module(p, outputs):
    size, builder = tirx.Var(p.name(), "int64"), relax.BlockBuilder()
    variables = {
        value: relax.Var(
            p.name(),
            relax.TensorType([size if dim == "?" else dim for dim in value.shape], p.stored(value.dtype)),
        )
        for value in _inputs(p, outputs)
    }
    with builder.function("main", list(variables.values())):
        with builder.dataflow():
            for value in filter(lambda value: value.compute, _needed(p, outputs)):
                inputs, hint = (variables[source] for source in value.inputs), p.name()
                variables[value] = builder.emit_te(value.compute, *inputs, primfunc_name_hint=hint)
            result = builder.emit_output(relax.Tuple([variables[node] for node in outputs]))
        builder.emit_func_output(result)
    return builder.get()


def _inputs(p, outputs):
    return [value for value in _needed(p, outputs) if not value.compute]


def _arrays(p, outputs, seed):
    return [_data(p, node, [seed, at]) for at, node in enumerate(_inputs(p, outputs))]


def _llvm():
    """Its optimizer would take most of a case's time."""
    return tvm.target.Target({"kind": "llvm", "opt-level": 0})


def check_te(seed, machine=SIMULATOR):
    p, last = draw(seed)
    func, chip = _function(p, last), p.choose("h100", "h100", "b200", "rtx5090")
    shape = [p.extent(dim) for dim in last.shape]
    out = aligned(np.full(shape, 99, np.float32).astype(last.dtype))
    with warnings.catch_warnings(action="ignore", category=tirx_cuda.FallbackWarning):
        warnings.simplefilter("ignore", tirx_cuda.SlowCodeWarning)  # a drawn program may spill
        kernel = tirx_cuda.compile(func.with_attr("global_symbol", p.name()), machine.target(chip))
    machine.run(kernel, *_arrays(p, [last], seed), out)
    p.is_for_llvm = True
    expected = tvm.runtime.empty(shape, p.stored(last.dtype))
    tvm.compile(_function(p, last), _llvm())(*map(tvm.runtime.tensor, _arrays(p, [last], seed)), expected)
    _compare(p, last, out, expected.numpy())


def check_relax(seed, machine=SIMULATOR):
    """It needs a GPU, which may be the simulated one. Some intermediates are outputs too."""
    p, last = draw(seed)
    computed = [value for value in p.values if value.compute]
    outputs = list(dict.fromkeys([last, *p.random.sample(computed, min(len(computed), p.choose(0, 0, 1, 2)))]))

    def run(device, *target, **options):
        main = relax.VirtualMachine(tvm.compile(_module(p, outputs), *target, **options), device)["main"]
        return [tensor.numpy() for tensor in main(*(tvm.runtime.tensor(x, device) for x in _arrays(p, outputs, seed)))]

    with warnings.catch_warnings(action="ignore", category=tirx_cuda.FallbackWarning):
        actual = run(tvm.cuda(), tvm.target.Target(machine.target("h100")), relax_pipeline="tirx_cuda")
    p.is_for_llvm = True
    for value, ours, theirs in zip(outputs, actual, run(tvm.cpu(), _llvm()), strict=True):
        _compare(p, value, ours, theirs)
