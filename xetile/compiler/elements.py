"""Reading and writing one element, whose type in memory may be known only at run time."""

from collections.abc import Iterator
from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.arithmetic import Arithmetic
from xetile.compiler.code import I8, I32, I64, VOID, Code, element_of, register_type, shaped_like, stored_type


def from_memory(code: Code, x: Any, dtype: DType) -> Any:
    return code.icmp_unsigned("!=", x, x.type(None)) if dtype == dtypes.bool_ else x


def to_memory(code: Code, x: Any) -> Any:
    return code.zext(x, shaped_like(x, I8)) if element_of(x) == register_type(dtypes.bool_) else x


class Elements:
    """The elements behind a pointer. `stored` is the code and size of their type, unless that is `dtype`."""

    def __init__(self, dtype: DType, pointer: Any, *stored: Any) -> None:
        self.dtype, self.pointer, self.stored = dtype, pointer, stored
        self.registers = pointer, *stored
        self.name = f"{'any_as_' * bool(stored)}{dtype}_{pointer.type.addrspace}"

    def rebound(self, *registers: Any) -> "Elements":
        return Elements(self.dtype, *registers)

    def address(self, code: Code, index: Any) -> Any:
        if not self.stored:
            return code.at(self.pointer, index)
        start = code.at(code.as_pointer_to(self.pointer, I8), code.mul(index, code.zext(self.stored[1], I64)))
        return code.bitcast(start, self.pointer.type)

    def _cases(self, code: Code, address: Any, chosen: Any) -> Iterator[tuple[DType, Any]]:
        for number, kind in enumerate(dtypes.REAL):
            with code.if_then(code.icmp_unsigned("==", chosen, I32(number))):
                yield kind, code.as_pointer_to(address, stored_type(kind))

    def read(self, code: Code, index: Any) -> Any:
        """The element in the form that `dtype` has in memory."""

        def body(code: Code, address: Any, chosen: Any) -> Any:
            for kind, pointer in self._cases(code, address, chosen):
                value = Arithmetic(code).convert(from_memory(code, code.read(pointer), kind), kind, self.dtype)
                code.ret(to_memory(code, value))
            return stored_type(self.dtype)(None)

        address = self.address(code, index)
        if not self.stored:
            return code.read(address)
        return code.outlined(f"read_{self.name}", stored_type(self.dtype), [address, self.stored[0]], body)

    def write(self, code: Code, index: Any, value: Any) -> None:
        def body(code: Code, address: Any, chosen: Any, value: Any) -> None:
            value = from_memory(code, value, self.dtype)
            for kind, pointer in self._cases(code, address, chosen):
                code.write(pointer, to_memory(code, Arithmetic(code).convert(value, self.dtype, kind)))

        address = self.address(code, index)
        if not self.stored:
            code.write(address, value)
        else:
            code.outlined(f"write_{self.name}", VOID, [address, self.stored[0], value], body)
