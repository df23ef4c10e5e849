"""A reader of the machine code (SASS) that nvcc or Triton made, as cuobjdump prints it."""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(
    r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?(\S+?)(?: ([^;]*))?;.*\n\s+/\* 0x([0-9a-f]{16}) \*/"
)
_TWO_REGISTERS = re.compile(
    r"\.64|\.WIDE|^CS2R$|^D(ADD|MUL|FMA)|^(F2F|I2F|F2I).*\.[FSU]64|^LDSM.*2$"
)
_FOUR_REGISTERS = re.compile(r"\.128|^HMMA|^LDSM.*4$")
_TRACKED_GROUPS = 4  # of wgmmas in flight; older ones count as one


class Instruction(NamedTuple):
    """A load counts up one of the warp's six scoreboards. A user of its result waits for zero."""

    address: int
    is_predicated: bool
    opcode: str
    operands: str
    scoreboard: int
    awaited: int  # a mask of scoreboards

    def is_a(self, *names):
        return self.opcode.partition(".")[0] in names

    @property
    def is_wide_load(self):
        return self.is_a("LDG") and ".128" in self.opcode

    def awaits(self, scoreboards):
        return any(self.awaited >> scoreboard & 1 for scoreboard in scoreboards)

    @property
    def written(self):
        """The numbers of the ordinary registers that it writes."""
        predicate = r"(?:P\w+, )?" if self.is_a("LOP3", "SHFL") else ""
        first = re.match(rf"{predicate}R(\d+),", self.operands)
        if self.is_a("HGMMA"):
            return _registers(first, int(self.opcode.split("x")[1]) // 2)
        if _FOUR_REGISTERS.search(self.opcode):
            return _registers(first, 4)
        return _registers(first, 2 if _TWO_REGISTERS.search(self.opcode) else 1)


def _registers(first, number):
    return frozenset(range(int(first[1]), int(first[1]) + number) if first else ())


def instructions(listing):
    """Returns one function's instructions. The scoreboards are bits 110-112 and 116-121 of each."""
    return [
        Instruction(int(at, 16), bool(guard), opcode, operands, bits >> 46 & 7, bits >> 52 & 63)
        for at, guard, opcode, operands, upper_half in _INSTRUCTION.findall(listing)
        for bits in [int(upper_half, 16)]
    ]


def loops(code):
    """Returns the body of each loop."""
    code = code[: max(n for n, i in enumerate(code) if i.is_a("EXIT"))]  # rare paths lie after it
    jumps = [(int(i.operands.split()[-1], 16), i.address) for i in code if i.is_a("BRA")]
    return [code[start // 16 : end // 16 + 1] for start, end in jumps if start < end]


def product_loops(code):
    """Returns the body of each innermost loop that uses the tensor cores."""
    found = [body for body in loops(code) if count(body, "HMMA")]
    return [a for a in found if not any(b is not a and b[0] in a and b[-1] in a for b in found)]


def product_block(loop):
    """Returns the code around a loop's HMMAs, as far as the nearest branches."""
    products = [n for n, i in enumerate(loop) if i.is_a("HMMA")]
    branches = [-1, *(n for n, i in enumerate(loop) if i.is_a("BRA"))]
    start = max(n for n in branches if n < products[0])
    return loop[start + 1 : min(n for n in branches if n > products[-1]) + 1]


def count(code, *names):
    return sum(instruction.is_a(*names) for instruction in code)


def load_leads(loop):
    """Returns, for each 16-byte load, how many HMMAs issue before the warp waits for it."""
    return [count(between[:-1], "HMMA") for between in _loads_to_waits(loop)]


def moves_that_await_loads(loop):
    """Returns each copy between registers at which the warp waits for a 16-byte load."""
    waits = (between[-1] for between in _loads_to_waits(loop))
    return [wait for wait in waits if wait.is_a("MOV") or wait.opcode.startswith("IMAD.MOV")]


def loads_awaited_in_their_own_turn(loop):
    """Returns each 16-byte load for which the warp waits before the loop's next turn."""
    return [load for load, *_, wait in _loads_to_waits(loop) if wait.address > load.address]


def wgmma_races(code):
    """Returns each instruction that, on some path, writes a register of a wgmma in flight.

    A wgmma holds its sums, and any first operand in registers, until its group is waited for. A
    path has its place in the code and the groups in flight, of which the last is still open.
    """
    races, seen, paths = set(), set(), [(0, (frozenset(),))] * bool(code)
    while paths:
        if (path := paths.pop()) in seen:
            continue
        seen.add(path)
        at, groups = path
        one = code[at]
        # One wgmma may add to the sums of another.
        held = (r for group in groups for r, is_sum in group if not (is_sum and one.is_a("HGMMA")))
        if any(groups) and not one.written.isdisjoint(held):
            races.add(one)
        groups = _in_flight_after(one, groups)
        if one.is_a("BRA", "CALL"):
            paths.append((int(one.operands.split()[-1], 16) // 16, groups))
        if one.is_predicated or "," in one.operands or not one.is_a("BRA", "EXIT", "RET"):
            paths.append((at + 1, groups))
    return sorted(races)


def _in_flight_after(one, groups):
    if one.is_a("HGMMA"):
        operand = _registers(re.match(r"R\d+, R(\d+)", one.operands), 4)
        own = {(r, True) for r in one.written} | {(r, False) for r in operand}
        groups = (*groups[:-1], groups[-1] | own, *[frozenset()] * ("gsb0" in one.operands))
        return (groups[0] | groups[1], *groups[2:]) if len(groups) > _TRACKED_GROUPS else groups
    if one.opcode.startswith("WARPGROUP.DEPBAR") and not one.is_predicated:
        return groups[-1 - int(one.operands.split()[-1], 16) :]
    return groups


def _loads_to_waits(loop):
    for position, load in enumerate(loop):
        if load.is_wide_load:
            after = loop[position + 1 :] + loop[: position + 1]
            wait = next(n for n, i in enumerate(after) if i.awaits([load.scoreboard]))
            yield [load, *after[: wait + 1]]
