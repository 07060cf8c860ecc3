"""One run of `DispatchMatmuls`, which fuses each matmul of a module, builds its kernels and reports it."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import relax

from ..backend import targets
from ..errors import FallbackWarning
from ..frontends.build import in_root_block
from ..frontends.scheduling import DECLINED, Decision, decide
from ..planning import choice as planning
from ..schedules.declared import recognize
from ..schedules.matching import NoMatch
from ..schedules.matching.attention import has_softmax
from ..walking import rewrite
from .accounting import account
from .attention import AttentionFuser, adopt_kv_caches
from .bindings import with_bindings
from .constants import is_constant, with_transposed_constant
from .fusion import Fuser
from .graph import ByStructure, Node, called_function, own_functions, pure_regions, read_graph
from .indexed import match_indexed, picks_matrices
from .reports import Copy, MatmulReport
from .sizes import Sizes
from .splicing import splice

OPAQUE = {"op_pattern": 8}  # TVM's own fusion leaves such a function alone


def bound_function(decision: Decision) -> Any:
    """The scheduled function with its target attached, so that our lowering handles it for any build target."""
    func = decision.scheduled().with_attr({"target": decision.target, DECLINED: True})
    return in_root_block(func)


class Dispatch:
    """One run of the pass."""

    def __init__(self, mod: Any, target: Any, attrs: dict[str, Any], sizes: Sizes) -> None:
        self._mod, self._target, self._attrs, self._sizes = mod, target, attrs, sizes
        self._builder = relax.BlockBuilder(mod)
        self._chip = targets.chip_of(target)
        self._fuser, self._attention = Fuser(self._chip, attrs), AttentionFuser(self._chip)
        self._decision = ByStructure(lambda func: _decide(func.with_attr(attrs), "", target))
        self._kernel = ByStructure(self._add_kernel)
        self.entries: list[MatmulReport] = []
        self.kernels: dict[str, Decision] = {}

    def run(self) -> Any:
        """Fuse attention first. The matmuls then fuse the neighbours that attention has left."""
        for name, func in own_functions(self._mod):
            self._adopt_kv_caches(name.name_hint, func)
        for step in (self._fuse_attention, self._rewrite):
            for name, func in own_functions(self._mod):
                change = functools.partial(step, function=name.name_hint)
                self._builder.update_func(name, rewrite(func, relax.SeqExpr, change))
            self._mod = relax.transform.DeadCodeElimination()(self._builder.get())
            self._builder = relax.BlockBuilder(self._mod)
        return self._mod

    def _adopt_kv_caches(self, function: str, func: Any) -> None:
        for name, found, is_usual in adopt_kv_caches(self._mod, func, self._chip):
            kernel, callee = name.name_hint, self._mod[name]
            if isinstance(found, str):
                if is_usual:
                    warnings.warn(f"{kernel} is left to TVM: {found}.", FallbackWarning, stacklevel=2)
                self._decline(function, kernel, [kernel], found)
                continue
            decision = Decision(callee, kernel, self._target, found, planning.plan(found.problem, self._chip))
            self._builder.update_func(name, bound_function(decision))
            entry = _entry_of_attention(function, kernel, [kernel])
            self.entries.append(
                dataclasses.replace(entry, problem=found.problem, configs=tuple(decision.choices or ()))
            )

    def _decline(self, function: str, name: str, ops: list[str], reason: str) -> None:
        self.entries.append(dataclasses.replace(_entry_of_attention(function, name, ops), reason=reason))

    def _graphs(self, body: Any) -> Iterator[dict[Any, Node]]:
        """The graph of each side-effect-free region that contains a matmul."""
        regions = list(pure_regions(self._mod, body))
        for region in regions:
            if any(self._is_matmul(binding) for binding in region):
                others = [binding.value for other in regions if other is not region for binding in other]
                yield read_graph(self._mod, region, [body.body, *others])

    def _fuse_attention(self, body: Any, function: str) -> Any:
        fused = {}
        for found in (pattern for graph in self._graphs(body) for pattern in self._attention.find(graph)):
            ops, last = [node.name for node in found.nodes if node.func is not None], found.nodes[-1]
            if found.reason:
                message = f"The attention around {found.softmax.name} stores its scores: {found.reason}."
                warnings.warn(message, FallbackWarning, stacklevel=2)
                self._decline(function, found.softmax.name, ops, f"{found.reason}. So its scores are stored")
            else:
                fused[last.var] = self._call(last.binding, function, ops, *splice(found.nodes), None, ())
        return with_bindings(body, lambda binding: [fused.get(binding.var, binding)])

    def _rewrite(self, body: Any, function: str) -> Any:
        groups: dict[Any, Sequence[Node]] = {}
        copies: dict[Any, tuple[str | None, Sequence[Copy]]] = {}
        for graph in self._graphs(body):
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

        return with_bindings(body, lambda binding: [replace(binding)])

    def _is_matmul(self, binding: Any) -> bool:
        func = called_function(self._mod, binding.value)
        return isinstance(binding, relax.VarBinding) and func is not None and self._fuser.is_matmul(func)

    def _is_offered(self, binding: Any) -> bool:
        """True if the templates should see the call: a matmul, or a function that another family recognizes unfused."""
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
        """Emit the kernel's call and its report entry. `copy` says why the expert weights are copied, if they are."""
        func, arguments = self._with_constants_laid_out(func, arguments)
        callee, decision = self._kernel(func, ops)
        call = tvm.ir.Call(
            "relax.call_tir", [callee or binding.value.args[0], relax.Tuple(arguments)], ty_args=[binding.var.ty]
        )
        for operand_copy in (operand_copy for operand_copy in copies if operand_copy.action != "copies"):
            message = f"{decision.name} does not compute its operand itself: {operand_copy}."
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
        """Transpose a constant at compile time, if the fast kernels would otherwise have to copy it at each call."""
        for place, argument in enumerate(arguments):
            if (
                is_constant(argument)
                and len(argument.value.shape) > 1
                and (before := self._decision(func)).reason
                and before.plan
            ):
                other, others = with_transposed_constant(func, arguments, place)
                if (after := self._decision(other)).plan and _slowness(after) < _slowness(before):
                    func, arguments = other, others
        return func, arguments

    def _add_kernel(self, func: Any, ops: list[str]) -> tuple[Any, Decision]:
        """Add the function's kernel to the module.

        Returns its name, or None if no template takes it, and the decision.
        """
        taken = {var.name_hint for var in self._builder.get().get_global_vars()}
        decision = self._decision(func)
        problem = decision.match.problem if decision.match and has_softmax(func) else recognize(func)
        family = type(problem).__name__.lower() if problem else "gemm"
        stem = f"{family}_" + "_".join(dict.fromkeys(op.rstrip("0123456789") for op in ops))[:60]
        name = next(name for count in itertools.count() if (name := f"{stem}{count or ''}") not in taken)
        decision = dataclasses.replace(decision, name=name if decision.match else ops[0])
        if decision.match is None:
            return None, decision
        decision.warn()
        self.kernels[name] = decision
        return self._builder.add_func(bound_function(decision).with_attr(OPAQUE), name), decision


def _entry_of_attention(function: str, name: str, ops: list[str]) -> MatmulReport:
    """An entry with no work, since a cache's lengths are unknown, and unfused attention is counted in its matmuls."""
    fields: dict[str, Any] = {"problem": None, "configs": (), "reason": None, "kind": "attention"}
    return MatmulReport(function=function, variable="", kernel=name, ops=tuple(ops), **fields)


def _decide(func: Any, name: str, target: Any) -> Decision:
    if picks_matrices(func):
        with contextlib.suppress(NoMatch):
            found = match_indexed(func, chip := targets.chip_of(target))
            return Decision(func, name, target, found, planning.plan(found.problem, chip))
    return decide(func, name, target, products_only=True)


def _slowness(decision: Decision) -> tuple[bool, bool, int]:
    return (
        bool(decision.reason),
        bool(decision.plan and decision.plan.slow_path == "mma.sync"),
        len(decision.launches or ()),
    )
