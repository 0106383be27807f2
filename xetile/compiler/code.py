"""An LLVM builder with what every lowering needs: types, vectors, loops and calls."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64, VOID = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.VoidType()
PRIVATE, GLOBAL, LOCAL, GENERIC = 0, 1, 3, 4
Vector, Struct, UNDEFINED = ir.VectorType, ir.LiteralStructType, ir.Undefined


def stored_type(dtype: DType) -> Any:
    """A type in memory. Both 16-bit floats travel as their bits."""
    return {dtypes.float32: F32, dtypes.float64: F64}.get(dtype) or ir.IntType(8 * dtype.itemsize)


def register_type(dtype: DType) -> Any:
    return I1 if dtype == dtypes.bool_ else stored_type(dtype)


def element_of(x: Any) -> Any:
    return x.type.element if isinstance(x.type, Vector) else x.type


def shaped_like(x: Any, element: Any) -> Any:
    return Vector(element, x.type.count) if isinstance(x.type, Vector) else element


def vector_of(element: Any, count: int) -> Any:
    return element if count == 1 else Vector(element, count)


class Code(ir.IRBuilder):  # type: ignore[misc]
    convention = ""  # of the functions that a kernel calls

    def external(self, symbol: str, result: Any, *args: Any, attributes: Iterable[str] = ("convergent",)) -> Any:
        fn = self.module.globals.get(symbol)
        if fn is None:
            fn = ir.Function(self.module, ir.FunctionType(result, [x.type for x in args]), symbol)
            fn.calling_convention = self.convention
            for attribute in (*attributes, "nounwind"):
                fn.attributes.add(attribute)
        return self.call(fn, args)

    def outlined(self, name: str, result: Any, args: Sequence[Any], body: Callable[..., Any]) -> Any:
        """Calls a function that `body(code, *parameters)` defines once. Never inlining it shortens builds."""
        call = self.external(name, result, *args, attributes=("convergent", "noinline"))
        if (fn := call.callee).is_declaration:
            fn.linkage = "internal"
            inner = type(self)(fn.append_basic_block("entry"))
            value = body(inner, *fn.args)
            inner.ret_void() if result == VOID else inner.ret(value)
        return call

    def private(self, element: Any, count: int) -> Any:
        block = self.block
        self.position_at_start(self.function.entry_basic_block)
        memory = self.alloca(ir.ArrayType(element, count))
        memory.align = 64
        pointer = self.bitcast(memory, element.as_pointer())
        self.position_at_end(block)
        return pointer

    def as_pointer_to(self, pointer: Any, pointee: Any) -> Any:
        return self.bitcast(pointer, pointee.as_pointer(pointer.type.addrspace))

    def at(self, pointer: Any, index: Any) -> Any:
        return self.gep(pointer, [I64(index) if isinstance(index, int) else index])

    def read(self, pointer: Any, count: int = 1, align: int = 0) -> Any:
        element = pointer.type.pointee
        return self.load(self.as_pointer_to(pointer, vector_of(element, count)), align=align or size_of(element))

    def write(self, pointer: Any, value: Any) -> None:
        self.store(value, self.as_pointer_to(pointer, value.type), align=size_of(pointer.type.pointee))

    def shuffle(self, x: Any, order: Iterable[int], y: Any = None) -> Any:
        indices = list(order)
        return self.shuffle_vector(x, x.type(UNDEFINED) if y is None else y, Vector(I32, len(indices))(indices))

    def broadcast(self, x: Any, count: int) -> Any:
        if isinstance(x, ir.Constant):
            return Vector(x.type, count)([x] * count)
        return self.shuffle(self.insert_element(Vector(x.type, count)(UNDEFINED), x, I32(0)), [0] * count)

    def bundle(self, items: Sequence[Any]) -> Any:
        """A vector of these scalars; one scalar stays as it is."""
        if len(items) == 1:
            return items[0]
        vector = Vector(items[0].type, len(items))(UNDEFINED)
        for index, item in enumerate(items):
            vector = self.insert_element(vector, item, I32(index))
        return vector

    def part(self, vector: Any, index: int) -> Any:
        return self.extract_element(vector, I32(index)) if isinstance(vector.type, Vector) else vector

    def least(self, x: Any, y: Any) -> Any:
        return self.select(self.icmp_signed("<", x, y), x, y)

    def greatest(self, x: Any, y: Any) -> Any:
        return self.select(self.icmp_signed(">", x, y), x, y)

    def keep_rolled(self, back_edge: Any) -> None:
        """Kernels unroll by hand. A driver that unrolls further spills, and takes longer to build."""
        node = self.module.add_metadata([ir.MetaDataString(self.module, f"loop {len(self.module.metadata)}")])
        node.operands = (node, self.module.add_metadata([ir.MetaDataString(self.module, "llvm.loop.unroll.disable")]))
        back_edge.set_metadata("llvm.loop", node)

    @contextlib.contextmanager
    def counting(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        before, (head, body, after) = self.block, (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        index = self.phi(start.type)
        index.add_incoming(start, before)
        self.cbranch(self.icmp_signed("<", index, stop), body, after)
        self.position_at_end(body)
        yield index
        index.add_incoming(self.add(index, start.type(step)), self.block)
        self.keep_rolled(self.branch(head))
        self.position_at_end(after)

    def folding(self, stop: int, step: int, values: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
        """`values = body(index, values)` for each index of `range(0, stop, step)`, which is not empty."""
        before, inside, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.branch(inside)
        self.position_at_end(inside)
        index, *carried = phis = [self.phi(x.type) for x in (I64(0), *values)]
        results, following = body(index, carried), self.add(index, I64(step))
        for phi, first, later in zip(phis, (I64(0), *values), (following, *results), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, self.block)
        self.keep_rolled(self.cbranch(self.icmp_signed("<", following, I64(stop)), inside, after))
        self.position_at_end(after)
        return results


def size_of(element: Any) -> int:
    return {F16: 2, F32: 4, F64: 8}.get(element) or int(element.width) // 8
