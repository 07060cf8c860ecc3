"""Keeps ptxas from taking an accumulator's value before a `wgmma` for its value after it.

When ptxas eliminates common subexpressions within a basic block, it overlooks that a `wgmma` writes its accumulators.
So if a block computes `d + 1`, multiplies into `d` again and computes `d + 1` once more, both sums get the same value.
This is so in ptxas 13.0 to 13.5, and it prints no warning.

ptxas merges nothing across a `pmevent`, which is one instruction. So one is placed before each `wgmma.fence` that lies
between a read of a register and a `wgmma` that writes it. ptxas merges and unrolls blocks by itself, so only the loop
that waits for an mbarrier is trusted to end one. Most mainloops have such a wait there, and stay as they are.
"""

import collections
import re

_SEPARATOR = "pmevent.mask 0; "  # it triggers no event
_STATEMENT = re.compile(
    r"""
      //.*
    | (?P<ends_block> (?P<retry>[\w$]+): \s* mbarrier\.try_wait[^;]*; \s* @!\S+ \s+ bra \s+ (?P=retry); | \.entry\b)
    | (?P<fence> (?:@\S+ \s+)? wgmma\.fence)
    | wgmma\.mma_async[^{]* \{ (?P<written>[^}]*) \} [^;]*;
    | \bbra(?:\.uni)? \s+ (?P<target>[\w$]+)
    | (?P<label>[\w$]+): \s
    | , (?P<sources>[^;\n]*);
    """,
    re.VERBOSE,
)
_REGISTER = re.compile(r"[%\w$]+")


def with_reuses_separated(ptx: str) -> str:
    if "wgmma.fence" not in ptx:
        return ptx
    statements = [statement for statement in _STATEMENT.finditer(ptx) if statement.lastgroup]
    accumulators = {name for found in statements for name in _REGISTER.findall(found["written"] or "")}
    read_at_label, fences = collections.defaultdict[str, set[str]](set), set[int]()
    # A branch backwards adds to what was read before its label, so the scan repeats until that is stable.
    is_stable = False
    while not is_stable:
        is_stable, read, read_at_fence, fence = True, set[str](), set[str](), 0
        for statement in statements:
            match statement.lastgroup:
                case "ends_block":
                    read = set()
                case "sources":
                    read |= accumulators.intersection(_REGISTER.findall(statement["sources"]))
                case "target" if not read <= read_at_label[statement["target"]]:
                    read_at_label[statement["target"]] |= read
                    is_stable = False
                case "label":
                    read |= read_at_label[statement["label"]]
                case "fence":
                    read_at_fence, fence = set(read), statement.start()
                case "written" if not read_at_fence.isdisjoint(_REGISTER.findall(statement["written"])):
                    fences.add(fence)
    cuts = sorted(fences)
    return _SEPARATOR.join(ptx[start:end] for start, end in zip([0, *cuts], [*cuts, len(ptx)], strict=True))
