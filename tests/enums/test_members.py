"""Names, values and spellings, against MLIR's and LLVM's references."""

import enum
import pickle

import pytest
from support import oracles

from tirx_cuda import enums
from tirx_cuda.enums import intrinsics, llvm, nvvm
from tirx_cuda.errors import InvalidArgumentError

GROUPS = oracles.load("enums.json")


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_has_exactly_the_listed_enums_names_and_values(group):
    module = getattr(enums, group)
    assert GROUPS[group] == {
        name: {
            "flags": issubclass(family, enum.Flag),
            "members": {key: int(member) for key, member in family.__members__.items()},
        }
        for name, family in vars(module).items()
        if isinstance(family, enum.EnumType) and family.__module__ == module.__name__ and family.__members__
    }


@pytest.mark.parametrize(("group", "spellings"), oracles.load("mlir_spellings.json").items(), ids=["nvvm", "llvm"])
def test_str_is_mlirs_spelling(group, spellings):
    for name, expected in spellings.items():
        family = getattr(getattr(enums, group), name)
        # An alias is the same object as the first name of its value, and is spelled like it.
        assert {key: str(family[key]) for key in expected} == {key: expected[family[key].name] for key in expected}


def test_redux_kinds_are_spelled_as_in_mlir_assembly():
    assert " ".join(map(str, nvvm.ReduxKind)) == "add and max min or umax umin xor fmin fmax"


def test_flags_combine():
    flags = llvm.FastmathFlags.nnan | llvm.FastmathFlags.afn
    assert (str(flags), flags.ir, int(flags)) == ("nnan, afn", "nnan afn", 33)
    assert repr(flags) == "llvm.FastmathFlags.nnan | llvm.FastmathFlags.afn"
    assert pickle.loads(pickle.dumps(flags)) is flags


def test_a_member_is_found_by_spelling_and_by_value():
    assert nvvm.ProxyKind.parse("async.global") is nvvm.ProxyKind(2) is nvvm.ProxyKind.async_global
    with pytest.raises(InvalidArgumentError, match=r"no member spelled 'gpu'. Use one of 'cta', 'cluster'"):
        nvvm.SharedSpace.parse("gpu")
    with pytest.raises(InvalidArgumentError, match=r"no member of value 2. Use one of 0 \(CTA_1\), 1 \(CTA_2\)"):
        nvvm.CTAGroupKind(2)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (nvvm.CTAGroupKind.CTA_1, intrinsics.CTAGroupKind.CG_1),
        (nvvm.CTAGroupKind.CTA_2, intrinsics.CTAGroupKind.CG_2),
        (nvvm.FPRoundingMode.RM, llvm.RoundingMode.TowardNegative),
        (nvvm.MMATypes.bf16, nvvm.WGMMATypes.bf16),
        *((member, intrinsics.TMAReductionOp[member.name]) for member in nvvm.TMAReduxKind),
    ],
)
def test_twins_convert_by_meaning_and_never_pass_for_each_other(first, second):
    assert enums.convert(first, type(second)) is second
    assert enums.convert(second, type(first)) is first
    assert first != second
    assert enums.require(first, type(first), "x") is first
    with pytest.raises(InvalidArgumentError, match=f"x must be a member of .* Pass {first!r}"):
        enums.require(second, type(first), "x")


def test_what_has_no_twin_is_refused():
    with pytest.raises(InvalidArgumentError, match=r"No member of nvvm.CTAGroupKind means .*CG_NONE.*CG_1"):
        enums.convert(intrinsics.CTAGroupKind.CG_NONE, nvvm.CTAGroupKind)
    for value in (1, "cta_2", nvvm.MMALayout.col):
        with pytest.raises(InvalidArgumentError, match="Its members are CTA_1, CTA_2"):
            enums.require(value, nvvm.CTAGroupKind, "group")
