"""The pass, the dlight rule, and the pipeline that is made of them."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax.backend.cuda import pipeline as stock
from tvm.s_tir.dlight import ScheduleRule

from ..backend import targets
from ..backend.calls import is_call_to
from ..errors import FallbackWarning
from ..frontends.build import in_root_block
from ..frontends.matching import NoMatch
from ..frontends.matching.dataflow import rewrite
from ..frontends.matching.match import FAST_ACCUMULATE, TF32
from ..frontends.scheduling import DECLINED, Decision, decide
from ..planning import choice as planning
from ..schedules.declared import recognize
from .accounting import account
from .constants import fold_unless_quantized, is_constant, turned
from .fusion import Fuser
from .graph import ByStructure, Node, called_function, read_graph, splice
from .indexed import match_indexed, picks_matrices
from .layouts import channels_last
from .reports import Copy, MatmulReport, Report
from .sizes import Sizes

_IN_PLACE = ("relax.call_tir_inplace", "relax.call_inplace_packed")
_OPAQUE = {"op_pattern": 8}  # TVM's own fusion leaves such a function alone


def _resolve(target: Any) -> Any:
    return targets.resolve(tvm.target.Target.current() if target is None else target)


def _bound(decision: Decision) -> Any:
    """Scheduled, and with its target, so that our lowering takes it whatever the module is built for."""
    func = decision.scheduled().with_attr({"target": decision.target, DECLINED: True})
    return in_root_block(func) if sum(map(tirx.is_buffer_var, func.params)) == 2 else func


@tvm.transform.module_pass(opt_level=0, name="tirx_cuda.DispatchMatmuls")
class DispatchMatmuls:
    """Fuse each matmul with its neighbours, and give it a template's kernels. Run it after `LegalizeOps`.

    Without a `target` it takes the current one. `report` then describes the last module that it ran on.
    """

    def __init__(
        self,
        target: Any = None,
        *,
        tf32: bool = False,
        fast_accumulate: bool = False,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self._target, self._sizes = target, sizes
        self._attrs = {key: True for key, value in ((TF32, tf32), (FAST_ACCUMULATE, fast_accumulate)) if value}
        self.report = Report()

    def transform_module(self, mod: Any, _context: Any) -> Any:
        sizes = Sizes(self._sizes)
        dispatch = _Dispatch(relax.transform.CanonicalizeBindings()(mod), _resolve(self._target), self._attrs, sizes)
        result = dispatch.run()
        self.report = Report(dispatch.entries, sizes.used)
        return result


class _Dispatch:
    """One run of the pass."""

    def __init__(self, mod: Any, target: Any, attrs: dict[str, Any], sizes: Sizes) -> None:
        self._mod, self._target, self._attrs, self._sizes = mod, target, attrs, sizes
        self._builder = relax.BlockBuilder(mod)
        self._fuser = Fuser(targets.chip_of(target), attrs)
        self._decision = ByStructure(lambda func: _decide(func.with_attr(attrs), "", target))
        self._kernel = ByStructure(self._add_kernel)
        self.entries: list[MatmulReport] = []

    def run(self) -> Any:
        for name, func in self._mod.functions_items():
            # What `Primitive` and `Codegen` mark belongs to another pass.
            if isinstance(func, relax.Function) and not {"Primitive", "Codegen"} & set(func.attrs.keys()):
                change = functools.partial(self._rewrite, function=name.name_hint)
                self._builder.update_func(name, rewrite(func, relax.SeqExpr, change))
        return relax.transform.DeadCodeElimination()(self._builder.get())

    def _rewrite(self, body: Any, function: str) -> Any:
        groups: dict[Any, Sequence[Node]] = {}
        copies: dict[Any, tuple[str | None, Sequence[Copy]]] = {}
        stretches = list(_stretches(body))
        for stretch in stretches:
            if any(self._is_matmul(binding) for binding in stretch):
                others = [binding.value for each in stretches if each is not stretch for binding in each]
                graph = read_graph(self._mod, stretch, [body.body, *others])
                found = self._fuser.groups(graph)
                ends = frozenset(max(group, key=lambda node: node.position) for group in found)
                for group in found:
                    nodes = sorted(group, key=lambda node: node.position)
                    experts, groups[nodes[-1].var] = self._fuser.why_copied(graph, group), nodes
                    copies[nodes[-1].var] = (
                        experts,
                        () if experts else list(self._fuser.operands.copies(graph, group, ends)),
                    )
        absorbed = {node.var for nodes in groups.values() for node in nodes}

        def replace(binding: Any) -> Any:
            copy = copies.get(binding.var, (None, ()))
            if len(nodes := groups.get(binding.var, ())) > 1:
                ops = [node.name for node in nodes if node.func is not None]
                return self._call(binding, function, ops, *splice(nodes), *copy)
            if not (nodes or (self._is_offered(binding) and binding.var not in absorbed)):
                return binding
            callee, arguments = binding.value.args
            func = self._mod[callee].without_attr("global_symbol")
            return self._call(binding, function, [callee.name_hint], func, list(arguments.fields), *copy)

        return relax.SeqExpr([type(block)([*map(replace, block.bindings)]) for block in body.blocks], body.body)

    def _is_matmul(self, binding: Any) -> bool:
        func = called_function(self._mod, binding.value)
        return isinstance(binding, relax.VarBinding) and func is not None and self._fuser.is_matmul(func)

    def _is_offered(self, binding: Any) -> bool:
        """To the templates: a matmul, or what another family recognises, which is taken as it stands."""
        func = called_function(self._mod, binding.value)
        is_other = isinstance(binding, relax.VarBinding) and func is not None and self._fuser.is_recognized(func)
        return is_other or self._is_matmul(binding)

    def _call(
        self,
        binding: Any,
        function: str,
        ops: list[str],
        func: Any,
        arguments: list[Any],
        copy: str | None,
        copies: Sequence[Copy],
    ) -> Any:
        """`copy` says why its experts are copied, if they are."""
        func, arguments = self._with_constants_laid_out(func, arguments)
        callee, decision = self._kernel(func, ops)
        call = tvm.ir.Call(
            "relax.call_tir", [callee or binding.value.args[0], relax.Tuple(arguments)], ty_args=[binding.var.ty]
        )
        for each in (each for each in copies if each.action != "copies"):
            message = f"{decision.name} does not compute its operand itself: {each}."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        if copy:
            message = f"{decision.name} does not read its matrices in place: {copy}."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        self.entries.append(
            MatmulReport(
                function=function,
                variable=binding.var.name,
                kernel=decision.name,
                ops=tuple(ops),
                problem=decision.match.problem if decision.match else None,
                configs=tuple(decision.choices or ()),
                reason="; ".join(filter(None, (decision.reason, copy))) or None,
                copies=tuple(copies),
                **account(decision, call, ops, self._sizes),
            )
        )
        return relax.VarBinding(binding.var, self._builder.normalize(call)) if callee else binding

    def _with_constants_laid_out(self, func: Any, arguments: list[Any]) -> tuple[Any, list[Any]]:
        """A constant that the fast kernels would have to repack at each call is transposed now, if that helps."""
        for place, argument in enumerate(arguments):
            if (
                is_constant(argument)
                and len(argument.value.shape) > 1
                and (before := self._decision(func)).reason
                and before.plan
            ):
                other, others = turned(func, arguments, place)
                if (after := self._decision(other)).plan and _slowness(after) < _slowness(before):
                    func, arguments = other, others
        return func, arguments

    def _add_kernel(self, func: Any, ops: list[str]) -> tuple[Any, Decision]:
        """The new function's name, which is None if no template takes it."""
        taken = {each.name_hint for each in self._builder.get().get_global_vars()}
        decision, problem = self._decision(func), recognize(func)
        family = type(problem).__name__.lower() if problem else "gemm"
        stem = f"{family}_" + "_".join(dict.fromkeys(op.rstrip("0123456789") for op in ops))[:60]
        name = next(name for count in itertools.count() if (name := f"{stem}{count or ''}") not in taken)
        decision = dataclasses.replace(decision, name=name if decision.match else ops[0])
        if decision.match is None:
            return None, decision
        decision.warn()
        return self._builder.add_func(_bound(decision).with_attr(_OPAQUE), name), decision


def _decide(func: Any, name: str, target: Any) -> Decision:
    if picks_matrices(func):
        with contextlib.suppress(NoMatch):
            found = match_indexed(func, chip := targets.chip_of(target))
            return Decision(func, name, target, found, planning.plan(found.problem, chip))
    return decide(func, name, target)


def _slowness(decision: Decision) -> tuple[bool, bool, int]:
    return (
        bool(decision.reason),
        bool(decision.plan and decision.plan.slow_path == "mma.sync"),
        len(decision.launches or ()),
    )


def _stretches(body: Any) -> Iterator[list[Any]]:
    """Runs of bindings in which no tensor changes, so that a read can be put off."""
    for block in body.blocks:
        stretch: list[Any] = []
        for binding in block.bindings:
            if any(is_call_to(binding.value, op) for op in _IN_PLACE) or relax.analysis.contains_impure_call(
                binding.value
            ):
                yield from (stretch, [binding])
                stretch = []
            else:
                stretch.append(binding)
        yield stretch


class MatmulRule(ScheduleRule):  # type: ignore[misc]
    """For `dlight.ApplyDefaultSchedule`, before its own rules. It takes a function as it comes, and fuses nothing."""

    def apply(self, func: Any, target: Any, tunable: bool) -> Any:
        if not isinstance(func, tirx.PrimFunc) or target.kind.name != "cuda":
            return None
        decision = decide(func, str(func.attrs.get("global_symbol", "matmul")), targets.resolve(target))
        decision.warn()
        return tvm.s_tir.Schedule(_bound(decision)) if decision.match else None


def _legalize(target: Any) -> list[Any]:
    return [
        *stock.library_dispatch_passes(target),
        tvm.transform.module_pass(channels_last, opt_level=0, name="tirx_cuda.ChannelsLast"),
        relax.transform.LegalizeOps(),
        relax.transform.AnnotateTIROpPattern(),
        tvm.transform.module_pass(fold_unless_quantized, opt_level=0, name="tirx_cuda.FoldConstant"),
    ]


def pipeline(target: Any = None, *, tf32: bool = False, fast_accumulate: bool = False) -> Any:
    """TVM's pipeline for CUDA, with the templates in it. `relax_pipeline="tirx_cuda"` names it."""

    def run(mod: Any, _context: Any) -> Any:
        chosen = _resolve(target)
        dispatch = DispatchMatmuls(chosen, tf32=tf32, fast_accumulate=fast_accumulate)
        with chosen:
            fuse = [
                *_legalize(chosen),
                dispatch,
                relax.transform.FoldConstant(),
                relax.transform.FuseOps(),
                relax.transform.FuseTIR(),
            ]
            mod = _schedule_the_rest(tvm.transform.Sequential(fuse)(mod), chosen)
            return tvm.transform.Sequential(stock.dataflow_lower_passes(chosen) + stock.finalize_passes(chosen))(mod)

    return tvm.transform.module_pass(run, opt_level=0, name="tirx_cuda")


def _schedule_the_rest(mod: Any, target: Any) -> Any:
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_host_func", False):
            given = func.attrs.get("target")
            if given is None or given.kind.name == "cuda":
                decision = decide(func.with_attr(DECLINED, True), name.name_hint, target)
                decision.warn()
                mod[name] = _bound(decision)
    return mod


def report(
    mod: Any,
    target: Any = None,
    *,
    tf32: bool = False,
    fast_accumulate: bool = False,
    sizes: Mapping[str, int] | None = None,
) -> Report:
    """What `pipeline` does with each product of a module, at those symbolic `sizes`. It compiles nothing."""
    chosen = _resolve(target)
    dispatch = DispatchMatmuls(chosen, tf32=tf32, fast_accumulate=fast_accumulate, sizes=sizes)
    with chosen:
        tvm.transform.Sequential([*_legalize(chosen), dispatch])(mod)
    return dispatch.report
