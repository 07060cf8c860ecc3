"""Workarounds for TVM's bugs, and uses of private names. tests/test_workarounds.py fails when one can be removed."""

import inspect
from typing import Any

import tvm
import tvm_ffi

from .walking import find


class Piece:
    """Base class of the objects that TVMScript may hold in a variable.

    TVM's own `T.meta_class` rejects an object that allocates registers without keeping them in an attribute.
    """

    _is_meta_class = True


def prime_inspect_cache() -> None:
    """Fill `inspect`'s module cache.

    Call this before importing dlight's rules, which define hundreds of TVMScript functions.

    TVM calls `inspect.stack()` for every one of them, and that searches all modules for every frame that has no file.
    With PyTorch loaded this takes minutes, unless the answers are already cached.
    """
    for name in ("importlib._bootstrap", "importlib._bootstrap_external"):
        inspect.modulesbyfile.setdefault(f"<frozen {name}>", name)
    for name in ("<frozen runpy>", "<string>"):
        inspect.modulesbyfile.setdefault(name, "__main__")


def keep_predicates_of_reductions(func: Any) -> Any:
    """Turn a reduction's single predicate into an `and`.

    After a cross-thread reduction, TVM guards the store only with the clauses of an `and`.

    A block with a single condition, as in dlight's GEMV, would otherwise write past the end of its output.
    """

    def doubled(realize: Any) -> Any:
        condition = realize.predicate
        if realize.block.init is None or isinstance(condition, tvm.tirx.And | tvm.tirx.IntImm):
            return realize
        return tvm.s_tir.SBlockRealize(
            realize.iter_values, tvm.tirx.And(condition, condition), realize.block, realize.span
        )

    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.s_tir.SBlockRealize, doubled)))


def skip_empty_grids(host: Any) -> Any:
    """Skip a launch whose symbolic grid size is 0.

    TVM's runtime would launch one CTA, which writes to an empty tensor.
    """

    def guarded(statement: Any) -> Any:
        launch = statement.value
        if getattr(getattr(launch, "op", None), "name", "") != "tirx.call_ffi_kernel":
            return statement
        # The tags that have an argument.
        tags = [tag for tag in map(str, launch.attrs.launch_params) if "Idx" in tag or "shared" in tag]
        grid = [size for tag, size in zip(tags, list(launch.args)[-len(tags) :], strict=True) if "blockIdx" in tag]
        nonempty = [size > 0 for size in grid if not isinstance(size, tvm.tirx.IntImm)]
        return tvm.tirx.IfThenElse(tvm.tirx.all(*nonempty), statement, None) if nonempty else statement

    return host.with_body(tvm_ffi.structural_map(host.body, (tvm.tirx.Evaluate, guarded)))


def keep_int64_operands(func: Any) -> Any:
    """Hide the int64 operands of `T.nvvm` ops from `NarrowDataType`.

    That pass makes an int32 of any argument that fits one, and a store of it would then write only four bytes.
    """

    def kept(operand: Any) -> Any:
        if isinstance(operand, tvm.ir.Tuple):
            return tvm.ir.Tuple([kept(field) for field in operand.fields])
        return tvm.tirx.call_pure_extern("int64", "static_cast<long long>", operand) if may_narrow(operand) else operand

    def may_narrow(operand: Any) -> bool:
        if isinstance(operand, tvm.ir.Tuple):
            return any(map(may_narrow, operand.fields))
        return not isinstance(operand, tvm.ir.TensorLoad) and getattr(operand.ty, "dtype", None) == "int64"

    def visit(call: Any) -> Any:
        if not getattr(call.op, "name", "").startswith("tirx.nvvm.") or not any(map(may_narrow, call.args)):
            return call
        return tvm.ir.Call(call.op, list(map(kept, call.args)), attrs=call.attrs, span=call.span, ret_ty=call.ty)

    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, visit)))


def is_row_major(buffer: Any) -> bool:
    """True if the buffer's layout is the default one.

    TVM's `is_trivial` does not see that where a stride is a product of three symbolic sizes.
    """
    if (layout := buffer.ty.layout) is None or layout.is_trivial():
        return True
    return bool(tvm_ffi.structural_equal(layout, tvm.tirx.decl_buffer(buffer.shape).ty.layout))


def dlight_would_miscount(func: Any) -> bool:
    """True if a single-element reduction has a neighbouring block. dlight inlines that block into both the init and the
    update, so `sum(x) + bias` would add the bias twice.
    """
    blocks = [block for block in find(tvm.s_tir.SBlock, func.body) if block.name_hint != "root"]

    def is_trivial_reduction(block: Any) -> bool:
        extents = [axis.dom.extent for axis in block.iter_vars if axis.iter_type == axis.CommReduce]
        return block.init is not None and all(getattr(extent, "value", None) == 1 for extent in extents)

    return len(blocks) > 1 and any(map(is_trivial_reduction, blocks))
