"""PyTorch's own operator samples (OpInfo): drawing them, running them through `from_torch`, and judging the results."""

import functools
import itertools
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import tvm
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from tvm import relax

import tirx_cuda.relax
from tirx_cuda.backend import targets
from tirx_cuda.backend.launching import as_array
from tirx_cuda.relax.attention import LEGALIZATIONS

DTYPES = ("float32", "float16", "bfloat16", "int64")
OPERATORS = {operator.full_name: operator for operator in op_db}
BATCH = 48  # samples that share one export and one build
PROBES = 4  # an operator counts as not accepted if this many of its samples, spread over all, are refused
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# Their last output holds indices, and which of several equal elements an index names is open.
ANY_OF_EQUALS = ("topk", "sort", "argsort", "kthvalue", "median")

# The OpInfos of the Core ATen operators that have another name there.
CORE_ALIASES = {
    "_cdist_forward": "cdist",
    "_fft_c2r": "fft.irfft",
    "_fft_r2c": "fft.rfft",
    "_local_scalar_dense": "item",
    "_native_batch_norm_legit": "nn.functional.instance_norm",  # without running statistics, which are training state
    "_native_batch_norm_legit_no_training": "nn.functional.batch_norm",
    "_pdist_forward": "nn.functional.pdist",
    "_to_copy": "to",
    "alias": "alias_copy",
    "convolution": " ".join(f"nn.functional.conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)),
    "index": "__getitem__",
    "reflection_pad1d": "nn.functional.pad",
    "upsample_bilinear2d": "nn.functional.upsample_bilinear",
    "upsample_nearest2d": "nn.functional.upsample_nearest",
}


class Case(NamedTuple):
    operator: str
    dtype: str
    number: int  # among the operator's samples of that type
    variant: str = "plain"  # or "nan", with special values in the first input, or "symbolic", with symbolic shapes


class Outcome(NamedTuple):
    case: Case
    verdict: str  # "right", "refused", "wrong", "crashed", or "skipped" if PyTorch cannot run or export it
    detail: str = ""


@functools.cache
def core_operators() -> set[str]:
    """The OpInfos of the Core ATen operators, less the backward ones and those that draw random numbers."""
    names = set()
    for name in filter(lambda name: "backward" not in name, dir(torch.ops.aten)):
        packet = getattr(torch.ops.aten, name)
        tags = [getattr(packet, overload).tags for overload in getattr(packet, "overloads", list)()]
        if any(torch.Tag.core in own and torch.Tag.nondeterministic_seeded not in own for own in tags):
            plain = name.lstrip("_").removesuffix("_with_indices")
            names |= {*CORE_ALIASES.get(name, "").split()} or {plain, f"nn.functional.{plain}"}
    return {full_name for full_name, operator in OPERATORS.items() if operator.name in names}


@functools.lru_cache(len(DTYPES))
def samples_of(operator: str, dtype: str) -> list[Any]:
    if getattr(torch, dtype) not in OPERATORS[operator].supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return list(OPERATORS[operator].sample_inputs_func(OPERATORS[operator], "cpu", getattr(torch, dtype), False))


class Sample:
    """One call of an operator, as a function of its tensors."""

    def __init__(self, case: Case, sample: Any) -> None:
        self.case = case
        self._leaves, self._spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [leaf.detach() for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        if case.variant == "nan" and self.tensors and self.tensors[0].is_floating_point():
            first = self.tensors[0] = self.tensors[0].clone(memory_format=torch.contiguous_format)
            draw = random.Random(str(case))
            for value in draw.sample([torch.nan, torch.inf, -torch.inf, 0.0], 2) if first.numel() else ():
                first.view(-1)[draw.randrange(first.numel())] = value

    def __call__(self, tensors: list[Any]) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        arguments, keywords = pytree.tree_unflatten(leaves, self._spec)
        results = pytree.tree_leaves(OPERATORS[self.case.operator](*arguments, **keywords))
        return [result for result in results if result is not None]

    def eager(self, *, exact: bool = False) -> list[Any]:
        """With `exact`, in float64."""
        tensors = [x.double() if exact and x.is_floating_point() else x for x in self.tensors]
        results = self([x.clone() if x.is_contiguous() and not x.storage_offset() else x for x in tensors])
        return [torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None) for x in results]

    def difference(self, actual: list[Any], expected: list[Any]) -> str:
        """Each element must be close to PyTorch's in the same type or in float64, or lie between those two."""
        for output, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                return f"output {output} is {ours.dtype} {[*ours.shape]}, and not {theirs.dtype} {[*theirs.shape]}"
            if self.case.operator in UNINITIALIZED or (is_close := self._is_close(ours, theirs)).all():
                continue
            is_index = self.case.operator in ANY_OF_EQUALS and output == len(actual) - 1 and ours.dtype == torch.int64
            if is_index and self._names_equals(ours, theirs):
                continue
            try:
                exact = self.eager(exact=True)[output].to(ours.dtype)
                is_close |= self._is_close(ours, exact)
                if ours.is_floating_point():
                    is_close |= (torch.minimum(theirs, exact) <= ours) & (ours <= torch.maximum(theirs, exact))
            except RuntimeError:  # the sample names a type, or has an argument that must keep its own
                is_close = is_close.clone()
            if not is_close.all():
                pairs = ours[~is_close][:4].tolist(), theirs[~is_close][:4].tolist()
                return f"output {output} has {pairs[0]} for {pairs[1]}, at {int((~is_close).sum())} of {ours.numel()}"
        return ""

    def _is_close(self, ours: Any, theirs: Any) -> Any:
        """The absolute tolerance is relative to the typical element, for sums that cancel."""
        if not theirs.is_floating_point():
            return ours == theirs
        tolerance = max(TOLERANCES[theirs.dtype], TOLERANCES.get(getattr(torch, self.case.dtype), 5e-5))
        finite = theirs[theirs.isfinite() & (theirs != 0)].double().abs()
        typical = float(finite.median()) if finite.numel() else 1.0
        return torch.isclose(ours.double(), theirs.double(), tolerance, tolerance * typical, equal_nan=True)

    def _names_equals(self, ours: Any, theirs: Any) -> bool:
        x = self.tensors[0]
        for axis in range(x.ndim):
            indices = [index if index.ndim == x.ndim else index.unsqueeze(axis) for index in (ours, theirs)]
            others = [other for other in range(x.ndim) if other != axis]
            if all(indices[0].shape[other] == x.shape[other] for other in others) and ours.max() < x.shape[axis]:
                is_distinct = indices[0].sort(axis).values.diff(dim=axis).all()
                if (
                    is_distinct
                    and theirs.max() < x.shape[axis]
                    and self._is_close(*(x.gather(axis, index) for index in indices)).all()
                ):
                    return True
        return False


class Together(torch.nn.Module):
    def __init__(self, samples: list[Sample]) -> None:
        super().__init__()
        self.samples = samples

    def forward(self, tensors: list[list[Any]]) -> list[list[Any]]:
        return [sample(own) for sample, own in zip(self.samples, tensors, strict=True)]


def compiled(mod: Any) -> Any:
    """A function of PyTorch tensors. It uses our pipeline where there is a GPU, real or simulated, and else LLVM."""
    if (device := tvm.cuda()).exist:
        executable = tvm.compile(mod, targets.resolve(None), relax_pipeline="tirx_cuda")
    else:
        with (target := tvm.target.Target({"kind": "llvm", "opt-level": 0})):
            mod = relax.transform.LegalizeOps(LEGALIZATIONS)(relax.backend.DispatchSortScan()(mod))
        device, executable = tvm.cpu(), tvm.compile(mod, target)
    main = relax.VirtualMachine(executable, device)["main"]

    def on_device(x: Any) -> Any:
        return tvm.runtime.tensor(np.array(as_array(x.contiguous().view(-1))).reshape(x.shape), device)

    return lambda *tensors: [torch.from_dlpack(x.copyto(tvm.cpu())) for x in main(*map(on_device, tensors))]


def run_together(samples: list[Sample]) -> list[Outcome]:
    """If anything stops the group, each half is run by itself."""
    verdict = "skipped"
    try:
        expected = [sample.eager() for sample in samples]
        tensors = [[x.detach() for x in sample.tensors] for sample in samples]
        sizes = pytree.tree_map(lambda x: dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO), tensors)
        is_symbolic = samples[0].case.variant == "symbolic"
        program = torch.export.export(Together(samples), (tensors,), dynamic_shapes=[sizes] if is_symbolic else None)
        verdict = "refused"
        mod = tirx_cuda.relax.from_torch(program)
        verdict = "crashed"
        actual = iter(compiled(mod)(*pytree.tree_leaves(tensors)))
    except Exception as error:
        if len(samples) > 1:
            return run_together(samples[: len(samples) // 2]) + run_together(samples[len(samples) // 2 :])
        verdict = (
            "crashed" if verdict == "refused" and not isinstance(error, tirx_cuda.InvalidArgumentError) else verdict
        )
        return [Outcome(samples[0].case, verdict, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")]
    differences = [
        sample.difference([next(actual) for _ in own], own) for sample, own in zip(samples, expected, strict=True)
    ]
    return [
        Outcome(sample.case, "wrong" if text else "right", text)
        for sample, text in zip(samples, differences, strict=True)
    ]


def run(cases: list[Case]) -> list[Outcome]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        known = {key: samples_of(*key) for key in dict.fromkeys(case[:2] for case in cases)}
        samples = [Sample(case, known[case[:2]][case.number]) for case in cases]
        return [outcome for at in range(0, len(samples), BATCH) for outcome in run_together(samples[at : at + BATCH])]


def run_if_accepted(cases: list[Case]) -> list[Outcome]:
    """For the samples of one operator."""
    probes, outcomes = cases[:: -(-len(cases) // PROBES)], []
    while probes and all(outcome.verdict in ("refused", "skipped") for outcome in outcomes):
        outcomes += run([probes.pop()])
    is_accepted = outcomes[-1].verdict not in ("refused", "skipped") or cases[0].operator in core_operators()
    done = {outcome.case for outcome in outcomes}
    return outcomes + run([case for case in cases if case not in done and is_accepted])


def cases_of(operators: list[str], dtypes: Sequence[str] = DTYPES, variant: str = "plain") -> Iterator[list[Case]]:
    """Those of each operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in operators:
            yield [
                Case(name, dtype, number, variant) for dtype in dtypes for number in range(len(samples_of(name, dtype)))
            ]


def drawn(groups: list[list[Case]], count: int, seed: int) -> list[list[Case]]:
    """The operators take turns, in a shuffled order, so that those with many samples do not crowd out the others."""
    groups = [random.Random(f"{seed} {group[0].operator}").sample(group, len(group)) for group in groups if group]
    random.Random(seed).shuffle(groups)
    turns = (group[turn] for turn in range(max(map(len, groups))) for group in groups if turn < len(group))
    chosen = sorted(case for case, _ in zip(turns, range(count), strict=False))
    return [list(group) for _, group in itertools.groupby(chosen, lambda case: case.operator)]
