"""Build SPIR-V with Intel's offline GPU compiler, ocloc, and read the machine code. No GPU is needed."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from xetile.targets.xe import ocloc
from xetile.targets.xe.ocloc import find_ocloc as find_ocloc

_SPIRV_MAGIC = (0x07230203).to_bytes(4, "little")
_LABEL = re.compile(r"(\w+):")
_INSTRUCTION = re.compile(r"(?:\((\S+)\)\s*|\s+)([a-z][\w.]*)(.*)")
_BRANCHES = frozenset({"jmpi", "goto", "while", "brc", "brd", "break", "cont", "if", "else"})


class Instruction(NamedTuple):
    """One line of assembly. `mnemonic` has its suffix ("dpas.8x8"), `opcode` does not ("dpas")."""

    predicate: str
    mnemonic: str
    operands: str
    comment: str

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]

    @property
    def message(self) -> str:
        """What a send does, in the disassembler's words; but a load that receives nothing is called a prefetch."""
        lengths, _, text = self.comment.partition(";")
        text = text.strip() or self.mnemonic
        return re.sub(r"^load", "prefetch", text) if re.search(r"\brd:0\b", lengths) else text


@dataclass(frozen=True)
class Listing:
    """A run of instructions. Each counts as one, `sync` and branches too."""

    lines: tuple[Instruction, ...]

    def __len__(self) -> int:
        return len(self.lines)

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.lines)

    def __repr__(self) -> str:
        return f"<Listing of {len(self)}: {dict(self.opcodes.most_common())}>"

    def count(self, opcode: str) -> int:
        """How many have this opcode, bare ("send") or with its suffix ("send.slm")."""
        return sum(opcode in (line.opcode, line.mnemonic) for line in self)

    @property
    def opcodes(self) -> Counter[str]:
        return Counter(line.opcode for line in self)

    @property
    def messages(self) -> Counter[str]:
        """The sends, such as "load_block2d.ugm.d16v.a64.ca.ca", "prefetch.ugm.d32.a64" or "signal barrier"."""
        return Counter(line.message for line in self if line.opcode.startswith("send"))


@dataclass(frozen=True)
class Report:
    """What the compiler made of one kernel. Sizes are in bytes; `loops` holds the innermost ones, in order."""

    simd_size: int
    grf_count: int
    spill_size: int
    private_size: int
    slm_size: int
    has_stack_calls: bool
    uses_double: bool
    log: str = field(repr=False)
    assembly: str = field(repr=False)
    instructions: Listing
    loops: tuple[Listing, ...]
    dpas_loops: tuple[Listing, ...] = field(repr=False)  # the innermost among those loops that hold a dpas
    shortest_trip: Listing = field(repr=False)  # round the first of those, skipping each branch that it can
    gathers: tuple[str, ...] = ()  # of a user's kernel: each access that takes no block message, with its line and why

    registers = property(lambda self: self.grf_count, doc="Under the name that every target's report has.")

    def __str__(self) -> str:
        return "\n".join(f"{name}: {figure}" for name, figure in self.figures.items())

    @property
    def main_loop(self) -> Listing:
        """The first innermost loop around a dpas, or else the innermost loop with the most mad."""
        if not self.loops:
            raise ValueError("the kernel has no loop, or the compiler unrolled it; look at `instructions` instead")
        return self.dpas_loops[0] if self.dpas_loops else max(self.loops, key=lambda loop: loop.count("mad"))

    @property
    def figures(self) -> dict[str, str]:
        figures = {
            "machine code": f"{len(self.instructions)} instructions",
            "lanes": str(self.simd_size),
            "registers": str(self.grf_count),
            "spill": f"{self.spill_size} bytes",
            "private memory": f"{self.private_size} bytes",
            "local memory": f"{self.slm_size} bytes",
        }
        figures |= {f"gather {number}": text for number, text in enumerate(self.gathers, 1)}
        if not self.loops:
            return figures | {"loop": "none: the compiler unrolled it"}
        loop = self.main_loop
        return figures | {
            "loop": f"{len(loop)} instructions (a count, not a speed)",
            "loop opcodes": _counted(loop.opcodes),
            "loop messages": _counted(loop.messages),
        }


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def compile_offline(spirv: bytes, kernel: str, device: str, options: str = "") -> Report:
    """Build `spirv` for `device` (ocloc's name, such as "pvc") with the build `options`, and describe `kernel`."""
    if not isinstance(spirv, bytes | bytearray | memoryview):
        raise TypeError(f"spirv must be the module's bytes, not {type(spirv).__name__}")
    if spirv[:4] != _SPIRV_MAGIC:
        raise ValueError("spirv does not start with SPIR-V's magic number; pass the contents of a .spv file")
    binary, log = ocloc.build(bytes(spirv), device, options)
    texts = ocloc.disassemble(binary, device)
    _kernel_info(texts[".ze_info"], kernel)
    if f".text.{kernel}" not in texts:
        raise RuntimeError(f"ocloc wrote no assembly for {kernel!r}; is that too long for a file name?")
    return parse_report(kernel, texts[".ze_info"], texts[f".text.{kernel}"], log)


def parse_report(kernel: str, ze_info: str, assembly: str, log: str = "") -> Report:
    """Describe `kernel` from its module's .ze_info, its own disassembly and the build log."""
    info = _kernel_info(ze_info, kernel)
    lines, labels = _parse_assembly(assembly)
    everything = Listing(lines)
    spans = _loop_spans(lines, labels)
    with_dpas = [span for span in spans if any(lines[index].opcode.startswith("dpas") for index in span)]

    def number(key: str) -> int:
        return max(map(int, re.findall(rf"^\s+{key}:\s+(\d+)", info, re.MULTILINE)), default=0)

    def buffer(usage: str) -> int:
        """Older compilers give these sizes only in the list of each thread's buffers."""
        return sum(map(int, re.findall(rf"usage:\s+{usage}\s+size:\s+(\d+)", info)))

    def innermost(among: list[range]) -> list[range]:
        return [a for a in among if not any(a != b and a.start <= b.start and b.stop <= a.stop for b in among)]

    def listings(among: list[range]) -> tuple[Listing, ...]:
        return tuple(Listing(lines[span.start : span.stop]) for span in innermost(among))

    trip = _shortest_trip(lines, labels, innermost(with_dpas)[0]) if with_dpas else []
    flagged = re.search(r"has_stack_calls:\s+true", info) is not None
    return Report(
        simd_size=number("simd_size"),
        grf_count=number("grf_count"),
        spill_size=number("spill_size") or buffer("spill_fill_space"),
        private_size=number("private_size") or buffer("private_space"),
        slm_size=number("slm_size"),
        has_stack_calls=flagged or everything.count("calla") > 0 or _warns_of_calls(log, kernel),
        uses_double=any(re.search(r":df\b", line.operands) for line in lines),
        log=log,
        assembly=assembly,
        instructions=everything,
        loops=listings(spans),
        dpas_loops=listings(with_dpas),
        shortest_trip=Listing(tuple(lines[index] for index in trip)),
    )


def _kernel_info(ze_info: str, kernel: str) -> str:
    """The entry for `kernel` alone: the module also lists helpers of the compiler's own, with other figures."""
    section = re.search(r"^kernels:\n((?:[ \t].*\n?)*)", ze_info, re.MULTILINE)
    _, *parts = re.split(r"^  - name:\s+['\"]?([^\s'\"]+).*$", section[1] if section else "", flags=re.MULTILINE)
    entries: dict[str, str] = dict(zip(parts[::2], parts[1::2], strict=True))
    if kernel not in entries:
        raise ValueError(f"kernel={kernel!r} is not in the module, which holds: {', '.join(entries) or 'nothing'}")
    return entries[kernel]


def _warns_of_calls(log: str, kernel: str) -> bool:
    """A warning that names no kernel counts against all of them."""
    pattern = re.compile(r"stack.call|(undefined|unresolved) (external )?(symbol|reference)", re.IGNORECASE)
    named = (re.search(r"in kernel '([^']*)'", line) for line in log.splitlines() if pattern.search(line))
    return any(name is None or name[1] == kernel for name in named)


def _parse_assembly(assembly: str) -> tuple[tuple[Instruction, ...], dict[str, int]]:
    """The instructions, less the `illegal` ones that pad a kernel, and the index at which each label stands."""
    lines: list[Instruction] = []
    labels: dict[str, int] = {}
    for text in assembly.splitlines():
        code, _, comment = text.partition("//")
        if label := _LABEL.match(code):
            labels[label[1]] = len(lines)
        elif (found := _INSTRUCTION.match(code)) and found[2] != "illegal":
            lines.append(Instruction(found[1] or "", found[2], found[3].strip(), comment.strip()))
    return tuple(lines), labels


def _targets(line: Instruction, labels: dict[str, int]) -> list[int]:
    return [labels[word] for word in line.operands.split() if word in labels] if line.opcode in _BRANCHES else []


def _ways(lines: tuple[Instruction, ...], labels: dict[str, int], span: range) -> dict[int, int]:
    """The instructions that the span's first leads to within it, each with the one before it on a shortest way."""
    before, pending = {span.start: span.start}, deque([span.start])
    while pending:
        line = lines[index := pending.popleft()]
        leaves = (line.opcode == "jmpi" and line.predicate in ("", "W")) or "EOT" in line.operands
        for following in _targets(line, labels) + ([] if leaves else [index + 1]):
            if following in span and following not in before:
                before[following] = index
                pending.append(following)
    return before


def _shortest_trip(lines: tuple[Instruction, ...], labels: dict[str, int], span: range) -> list[int]:
    before, trip = _ways(lines, labels, span), [span[-1]]
    while trip[-1] != span.start:
        trip.append(before[trip[-1]])
    return trip[::-1]


def _loop_spans(lines: tuple[Instruction, ...], labels: dict[str, int]) -> list[range]:
    """Each loop, from its label to the last branch back to it, in order. A block out of line only seems to be one."""
    spans = (
        range(start, end + 1) for end, line in enumerate(lines) for start in _targets(line, labels) if start <= end
    )
    loops = {span.start: span for span in spans if span[-1] in _ways(lines, labels, span)}
    return [loops[start] for start in sorted(loops)]
