"""Calls of `matmul` on views and on tensors that share memory, drawn from a seed, and compared with NumPy.

A call must give NumPy's result and write nothing else. Only one that is wrong may be refused, and before any write.
"""

import random
import warnings

import numpy as np
from support.functions import aligned
from support.machines import SIMULATOR

import tirx_cuda


class Call:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.memories, self.may_be_refused, self.options = [], False, {}

    def choose(self, *options):
        return self.random.choice(options)

    def memory(self, shape, dtype):
        array = aligned(np.asarray(self.numbers.integers(-2, 3, shape)).astype(dtype))
        self.memories.append(array)
        return array

    def view(self, shape, dtype, *, is_written=False):
        """Its axes lie in any order, and each may be padded, offset, stepped, reversed or broadcast."""
        if self.random.random() < 0.5:
            return self.memory(shape, dtype)
        kinds = [
            self.choose(*["whole"] * 5, "padded", "padded", "offset", "stepped", "reversed", "broadcast") for _ in shape
        ]
        kinds = ["whole" if kind == "broadcast" and is_written else kind for kind in kinds]
        parts = [
            {
                "whole": (size, slice(None)),
                "padded": (size + 8, slice(size)),
                "offset": (size + 1, slice(1, None)),
                "stepped": (2 * size, slice(None, None, 2)),
                "reversed": (size, slice(None, None, -1)),
                "broadcast": (1, slice(None)),
            }[kind]
            for kind, size in zip(kinds, shape, strict=True)
        ]
        order = self.random.sample(range(len(shape)), len(shape)) if self.random.random() < 0.4 else range(len(shape))
        stored = self.memory([parts[axis][0] for axis in order], dtype).transpose(np.argsort(order))
        array = stored[(*(part for _, part in parts), ...)]
        return np.broadcast_to(array, shape) if "broadcast" in kinds else array

    def outputs(self, shape, dtype):
        """`out`, and perhaps a residual that is it, lies beside it, or overlaps it."""
        kind = self.choose("none", "apart", "same", "same", "interleaved", "shifted")
        if kind in ("interleaved", "shifted") and shape:
            axis = self.random.randrange(len(shape))
            room = [size + (8 if at == 1 else 0) for at, size in enumerate(shape)]  # so that batch axes do not merge
            room[axis] = 2 * shape[axis] if kind == "interleaved" else shape[axis] + 1
            both, inside = self.memory(room, dtype), [slice(size) for size in shape]
            start = shape[axis] if kind == "interleaved" else 1
            residual, out = (
                both[tuple(inside)],
                both[(*inside[:axis], slice(start, start + shape[axis]), *inside[axis + 1 :])],
            )
            self.may_be_refused = np.shares_memory(residual, out)
            return {"out": out, "residual": residual}
        out = self.view(shape, dtype, is_written=True)
        return {"out": out} | (
            {} if kind == "none" else {"residual": out if kind == "same" else self.view(shape, dtype)}
        )


def dense(call):
    m, n, k = call.choose(1, 1, 5, 24), call.choose(1, 7, 16, 16), call.choose(0, 3, 16, 32, 32)
    of_a, of_b = call.choose(
        *[((), ())] * 3, ((2,), (2,)), ((2,), ()), ((2, 3), (2, 3)), ((2, 1), (2, 2)), ((2, 2), (2,))
    )
    a, b = call.view((*of_a, m, k), "float16"), call.view((*of_b, k, n), "float16")
    a, b = (a[..., 0, :], b) if not of_a and call.random.random() < 0.1 else (a, b)
    product = a.astype("float64") @ b.astype("float64")
    options = call.outputs(product.shape, "float16")
    if call.random.random() < 0.3:
        options["bias"] = call.view((n,), "float16")
    if call.random.random() < 0.05 and a.shape == product.shape and a.flags.writeable:
        options["out"], call.may_be_refused = a, True
    return a, b, options, product + options.get("bias", 0) + options.get("residual", 0)


def grouped(call):
    groups, m, n, k = call.choose(2, 3), call.choose(3, 6, 20), 16, 32
    sizes = call.numbers.multinomial(m, [1 / groups] * groups).astype("int32")
    owners = np.repeat(range(groups), sizes)
    a, b = call.view((m, k), "float16"), call.view((groups, k, n), "float16")
    product = np.einsum("mk,mkn->mn", a.astype("float64"), b.astype("float64")[owners])
    options = call.outputs((m, n), "float16") | {"group_sizes": sizes}
    name, shape = call.choose(
        ("a_scale", (m, 1)), ("a_scale", (groups, 1, 1)), ("a_scale", (groups, m, 1)), ("b_scale", (groups, 1, n))
    )
    options[name] = call.memory(shape, "float32")
    call.may_be_refused |= name == "a_scale" and len(shape) == 3
    factors = np.broadcast_to(options[name], (groups, m, n))[owners, np.arange(m)]
    return a, b, options, product * factors + options.get("residual", 0)


def int4(call):
    group, m, n = call.choose(32, 48, 64, 96, 128, 192), call.choose(1, 5), 16
    k = group * 2
    a, weights = call.memory((m, k), "float16"), call.numbers.integers(-2, 3, (n, k))
    packed, scales = call.memory((n, k // 2), "uint8"), call.memory((n, 2), "float16")
    packed[...] = tirx_cuda.pack_int4(weights)
    options = call.outputs((m, n), "float32") | {"b_dtype": "int4", "b_scale": scales.T}
    call.may_be_refused |= group not in (32, 64, 128)
    product = a.astype("float64") @ (weights * scales.astype("float64").repeat(group, 1)).T
    return a, packed.T, options, product + options.get("residual", 0)


def check_call(seed, machine=SIMULATOR):
    call = Call(seed)
    kind = call.choose(*[dense] * 8, grouped, int4)
    a, b, options, expected = kind(call)
    chip = "h100" if kind is int4 else call.choose("h100", "h100", "b200", "a100")
    story = ", ".join(
        f"{name} {np.shape(argument)} {getattr(argument, 'strides', '')}"
        for name, argument in {"a": a, "b": b, **options}.items()
    )
    out, before = options["out"], [memory.copy() for memory in call.memories]
    old = out.copy()
    try:
        with warnings.catch_warnings(action="ignore", category=tirx_cuda.FallbackWarning):
            machine.matmul(chip, a=a, b=b, **options)
    except ValueError as error:
        assert isinstance(error, tirx_cuda.Error) and call.may_be_refused, f"{error}: {story}"
    else:
        np.testing.assert_array_equal(out, expected.astype(out.dtype), err_msg=story)
        out[...] = old
    for now, then in zip(call.memories, before, strict=True):
        np.testing.assert_array_equal(now, then, err_msg=f"it wrote where it must not: {story}")
