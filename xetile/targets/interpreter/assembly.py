"""The text that `ocloc disasm` prints, cut into instructions."""

import re
from dataclasses import dataclass

from xetile.targets.interpreter.errors import NotModelledError

_INSTRUCTION = re.compile(
    r"(?:\((?P<predicate>\S+)\) )?(?P<mnemonic>[a-z][\w.]*) ?(?:\((?P<count>\d+)\|M(?P<first>\d+)\))? ?"
    r"(?:\((?P<condition>\w\w)\)(?P<flag>f\d\.\d))?(?P<operands>[^{]*)(?:\{(?P<options>.*)\})?"
)


@dataclass(frozen=True, slots=True)
class Instruction:
    """It works on `count` lanes, whose masks and flags start at lane `first`."""

    mnemonic: str
    count: int
    first: int
    ignores_mask: bool
    predicate: str
    condition: str
    flag: str
    operands: list[str]
    options: list[str]
    message: str  # what a send's descriptor means, in the words of Intel's disassembler
    lengths: str  # of what it sends and receives

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]


class Listing:
    """Lines are parsed when they are reached, as most of a long kernel's never are."""

    def __init__(self, assembly: str) -> None:
        self.lines: list[str] = []
        self.labels: dict[str, int] = {}
        for line in map(str.strip, assembly.splitlines()):
            if line.endswith(":") and " " not in line:
                self.labels[line[:-1]] = len(self.lines)
            elif line and not line.startswith("//"):
                self.lines.append(line)
        self.lines.append("illegal")

    def text(self, pc: int) -> str:
        return " ".join(self.lines[pc].split())

    def instruction(self, pc: int) -> Instruction:
        code, _, comment = self.text(pc).partition("//")
        found = _INSTRUCTION.fullmatch(code.strip())
        if found is None:
            raise NotModelledError("the line is not understood")
        lengths, _, message = comment.rpartition(";")
        guards = (found["predicate"] or "").split("&")
        return Instruction(
            mnemonic=found["mnemonic"],
            count=int(found["count"] or 1),
            first=int(found["first"] or 0),
            ignores_mask=guards[0] == "W",
            predicate=guards[-1].removeprefix("W"),
            condition=found["condition"] or "",
            flag=found["flag"] or "",
            operands=found["operands"].split(),
            options=(found["options"] or "").split(","),
            message=message.strip(),
            lengths=lengths.strip(),
        )
