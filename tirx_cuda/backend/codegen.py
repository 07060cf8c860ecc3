"""From lowered device functions to a cubin, and from that to a module of TVM's CUDA runtime."""

import json
from typing import Any, NamedTuple, Self

import tvm

from . import cache, driver, stock_codegen
from .source_lines import Markers
from .toolchain import Binary, compile_cuda


class Signature(NamedTuple):
    """A device kernel's parameters."""

    names: list[str]
    dtypes: list[str]  # "handle" for a pointer, and "tensormap"
    launch_tags: list[str]


def function_info(name: str, signature: Signature) -> Any:
    return tvm.ir.make_node(
        "runtime.FunctionInfo",
        name=name,
        arg_types=[tvm.DataType("handle" if dtype == "tensormap" else dtype) for dtype in signature.dtypes],
        launch_param_tags=signature.launch_tags,
        arg_extra_tags=[int(dtype == "tensormap") for dtype in signature.dtypes],
    )


class DeviceCode(NamedTuple):
    source: str
    binary: Binary
    signatures: dict[str, Signature]

    def to_entry(self) -> cache.Entry:
        return {
            "kernel.cu": self.source.encode(),
            "kernel.ptx": self.binary.ptx.encode(),
            "kernel.cubin": self.binary.cubin,
            "ptxas.log": self.binary.log.encode(),
            "signatures.json": json.dumps(self.signatures).encode(),
        }

    @classmethod
    def from_entry(cls, entry: cache.Entry) -> Self:
        binary = Binary(entry["kernel.ptx"].decode(), entry["kernel.cubin"], entry["ptxas.log"].decode())
        signatures = {name: Signature(*fields) for name, fields in json.loads(entry["signatures.json"]).items()}
        return cls(entry["kernel.cu"].decode(), binary, signatures)

    def load(self) -> Any:
        """A runnable module. It needs the driver."""
        functions = {name: function_info(name, signature) for name, signature in self.signatures.items()}
        create = tvm.get_global_func("ffi.Module.create.cuda")
        return create(self.binary.cubin, "cubin", functions, {"cuda": self.source, "ptx": self.binary.ptx})


NO_DEVICE_CODE = DeviceCode("", Binary("", b"", ""), {})


def _parameter_dtype(parameter: Any) -> str:
    if not isinstance(parameter.ty, tvm.ir.PointerType):
        return str(parameter.ty.dtype)
    return "tensormap" if isinstance(parameter.ty.element_type, tvm.tirx.TensorMapType) else "handle"


def generate(mod: Any, target: Any) -> DeviceCode:
    markers = Markers()
    # By name, so that the same module gives the same source.
    functions = sorted(mod.functions.items(), key=lambda item: item[0].name_hint)
    marked = tvm.IRModule({name: markers.insert(func) for name, func in functions}, attrs=mod.attrs)
    source = markers.to_comments(stock_codegen.generate(marked, target).inspect_source("cuda"))
    signatures = {
        str(func.attrs["global_symbol"]): Signature(
            [str(parameter.name).removesuffix("_ptr") for parameter in func.params],
            [_parameter_dtype(parameter) for parameter in func.params],
            [str(tag) for tag in func.attrs.get("tirx.kernel_launch_params", [])],
        )
        for _, func in functions
        if "global_symbol" in func.attrs
    }
    arch = str(target.attrs["arch"])
    entry = cache.cached(
        f"{arch} {signatures} {source}", lambda: DeviceCode(source, compile_cuda(source, arch), signatures).to_entry()
    )
    return DeviceCode.from_entry(entry)


def build_runtime_module(mod: Any, target: Any) -> Any:
    """`target.build.cuda` for our targets. With no driver TVM has only a module of source, but that is compiled too."""
    code = generate(mod, target)
    if driver.has_tvm_runtime():
        return code.load()
    name, func = next(iter(mod.functions.items()))
    notice = tvm.ir.StringImm(stock_codegen.notice(str(target.attrs["arch"])))
    noted = func.with_body(tvm.tirx.AttrStmt(0, "pragma_import_c", notice, func.body))
    return stock_codegen.generate(tvm.IRModule({**mod.functions, name: noted}, attrs=mod.attrs), target)


def compile_exported(source: str, arch: str) -> bytes:
    """The cubin for a library that was exported as source, as it is loaded."""
    driver.require_gpu("Load the library where there is one.")
    driver.require_chip(arch, "Build the library again, for that chip.")
    entry = cache.cached(f"{arch} {source}", lambda: DeviceCode(source, compile_cuda(source, arch), {}).to_entry())
    return DeviceCode.from_entry(entry).binary.cubin
