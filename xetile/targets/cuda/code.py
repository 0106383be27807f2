"""A PTX kernel's entry, inline assembly, and the way from LLVM's text to PTX.

LLVM 15 does not know sm_90. So the code is generated for sm_80, whatever is newer is inline assembly, and the header
is rewritten.
"""

import re
from collections.abc import Sequence
from typing import Any, Self

from llvmlite import binding, ir

from xetile.compiler.code import F32, F64, GLOBAL, I1, I8, I16, I32, I64, VOID, Code, size_of
from xetile.compiler.passes import optimise
from xetile.core import ENTRY, Parameters
from xetile.targets.cuda.offline import Needs

GROUPS, MAP = "xetile_groups", "xetile_map_"
_TRIPLE = "nvptx64-nvidia-cuda"
_LETTERS = {I1: "b", I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}


class PtxCode(Code):
    @classmethod
    def of(cls, parameters: Parameters) -> Self:
        """At the start of a new kernel."""
        module = ir.Module("xetile", ir.Context())
        module.triple = _TRIPLE
        scalars, arrays = (
            ir.ArrayType(I64, len(parameters.scalars)).as_pointer(),
            [I8.as_pointer(GLOBAL)] * len(parameters.arrays),
        )
        entry = ir.Function(module, ir.FunctionType(VOID, [*arrays, scalars]), ENTRY)
        entry.args[-1].add_attribute("byval")
        entry.args[-1].attributes.align = 8
        entry.calling_convention = "ptx_kernel"
        set.add(entry.attributes, "mustprogress")
        return cls(entry.append_basic_block("entry"))

    def ptx(
        self,
        text: str,
        args: Sequence[Any] = (),
        results: Sequence[Any] = (),
        effect: str = "",
        tied: Sequence[Any] = (),
    ) -> list[Any]:
        """`$0` and on name the `tied` registers, which it updates, or else the results, and then the arguments.

        `effect` is "readnone" or "readonly", if it has no other.
        """
        kinds = [x.type for x in tied] or list(results)
        rules = ["=" + _LETTERS[kind] for kind in kinds] + [_LETTERS[x.type] for x in args]
        rules += [*map(str, range(len(tied))), *["~{memory}"] * (effect != "readnone")]
        result = ir.LiteralStructType(kinds) if len(kinds) > 1 else kinds[0] if kinds else VOID
        call = self.asm(
            ir.FunctionType(result, [x.type for x in (*args, *tied)]), text, ",".join(rules), [*args, *tied], not effect
        )
        for attribute in filter(None, ("nounwind", effect, "convergent" * ("sync" in text or not effect))):
            call.attributes.add(attribute)
        if effect:  # or LLVM would keep a loop that nothing needs, and that may never end in a feeding warp
            set.add(call.attributes, "willreturn")
        return [self.extract_value(call, at) for at in range(len(kinds))] if len(kinds) > 1 else [call]

    def pure(self, text: str, result: Any, *args: Any) -> Any:
        return self.ptx(text, args, [result], "readnone")[0]

    def intrinsic(self, name: str, *args: Any) -> Any:
        kind = args[0].type
        suffix = f"f{8 * size_of(kind)}"
        if name == "sqrt":  # Importing numba can make LLVM declare SVML's functions beside each `llvm.sqrt`.
            return self.pure(f"sqrt.rn.{suffix} $0, $1;", kind, *args)
        return self.external(f"llvm.{name}.{suffix}", kind, *args, attributes=["readnone"])


def to_ptx(source: str, directives: str, needs: Needs, maps: int) -> bytes:
    """The parameters that only inline assembly names are added here: the launch's work-groups, and its tensor maps."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(_TRIPLE).create_target_machine("sm_80", "+ptx70", opt=2)
    context = binding.create_context()
    with binding.parse_assembly(source, context) as module:
        optimise(module, machine)
        text = machine.emit_assembly(module)
    text = re.sub(r"\.version \S+\s+\.target \S+", ".version 8.4\n.target sm_90a", text)
    more = "".join([f",\n\t.param .u32 {GROUPS}", *(f",\n\t.param .align 64 .b8 {MAP}{at}[128]" for at in range(maps))])
    text = re.sub(rf"(\.entry {ENTRY}\([^)]*?)\s*\)", rf"\1{more}\n)\n{directives}", text)
    return f"{needs}\n{text}".encode()
