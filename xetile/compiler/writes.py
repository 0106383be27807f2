"""Which of a kernel's pointers it may write through, as its LLVM module shows."""

import collections
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from llvmlite import binding

from xetile.compiler.passes import optimise

Value: TypeAlias = binding.ValueRef
Place = tuple[Value, bool]  # a value or, with True, the memory that it points to

_COPIES = {"bitcast", "addrspacecast", "ptrtoint", "inttoptr", "phi", "select", "freeze", "add", "sub", "insertvalue"}
_NUMBERS = {binding.TypeKind.integer, binding.TypeKind.half, binding.TypeKind.float, binding.TypeKind.double}


def _has_pointers(kind: binding.TypeRef) -> bool:
    return bool(kind.is_pointer) or (kind.type_kind not in _NUMBERS and any(map(_has_pointers, kind.elements)))


class _Flow:
    """Where each pointer may go, in any order of the instructions, and which of them are written through."""

    def __init__(self, module: binding.ModuleRef) -> None:
        self._module = module
        self._next: dict[Place, list[Place]] = collections.defaultdict(list)
        self._written: set[Value] = set()
        for function in module.functions:
            for instruction in self._instructions(function):
                self._note(instruction, list(instruction.operands))

    @staticmethod
    def _instructions(function: Value) -> Iterator[Value]:
        return (instruction for block in function.blocks for instruction in block.instructions)

    def _derive(self, result: Value, sources: Iterable[Value]) -> None:
        for source in (x for x in sources if not x.is_constant):
            self._next[source, False].append((result, False))
            if _has_pointers(source.type):
                self._next[source, True].append((result, True))
                self._next[result, True].append((source, True))

    def _note(self, instruction: Value, operands: list[Value]) -> None:
        opcode = instruction.opcode
        if opcode in _COPIES:
            self._derive(instruction, operands)
        elif opcode in ("getelementptr", "extractvalue") and _has_pointers(instruction.type):
            self._derive(instruction, operands[:1])
        elif opcode == "load" and _has_pointers(instruction.type):
            self._next[operands[0], True].append((instruction, False))
        elif opcode == "store":
            self._next[operands[0], False].append((operands[1], True))
            self._written.add(operands[1])
        elif opcode in ("atomicrmw", "cmpxchg"):
            self._written.add(operands[0])
        elif opcode == "call" and operands[-1].value_kind == binding.ValueKind.function:
            self._note_call(instruction, self._module.get_function(operands[-1].name), operands[:-1])

    def _note_call(self, call: Value, function: Value, arguments: list[Value]) -> None:
        name = function.name
        if not function.is_declaration:
            for parameter, argument in zip(function.arguments, arguments, strict=True):
                self._derive(parameter, [argument])
            self._derive(call, (y for x in self._instructions(function) if x.opcode == "ret" for y in x.operands))
        elif name.startswith(("llvm.memcpy", "llvm.memmove")):
            self._next[arguments[1], True].append((arguments[0], True))
            self._written.add(arguments[0])
        elif name.startswith("llvm.memset") or ("__spirv_Atomic" in name and "AtomicLoad" not in name):
            self._written.add(arguments[0])

    def is_written(self, pointer: Value) -> bool:
        reached, waiting = set[Place](), [(pointer, False)]
        while waiting:
            place = waiting.pop()
            if place not in reached:
                reached.add(place)
                waiting += self._next[place]
        return any((x, False) in reached for x in self._written)


def written_parameters(text: str, kernel: str) -> frozenset[int]:
    """The places of the parameters that a store or an atomic update may reach.

    The optimiser first inlines calls and takes tuples apart, so that a pointer is not mistaken for its neighbour.
    """
    module = binding.parse_assembly(text, binding.create_context())
    optimise(module, binding.Target.from_default_triple().create_target_machine())
    flow, parameters = _Flow(module), module.get_function(kernel).arguments
    return frozenset(at for at, x in enumerate(parameters) if x.type.is_pointer and flow.is_written(x))
