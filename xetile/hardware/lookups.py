"""From XeTLA's enums and sizes to the numbers that ESIMD and the hardware use."""

from xetile.base import dtypes
from xetile.base.checks import element_size, one_of
from xetile.hardware.enums import (
    argument_type,
    as_member,
    atomic_op,
    cache_hint,
    data_size,
    fence_op,
    fence_scope,
    memory_kind,
)

# Indexed by atomic_op.
_ESIMD_ATOMICS = (2, 3, 0, 1, 11, 12, 7, 19, 20, 17, 16, 18, 4, 5, 8, 9, 10, 21, 22)
_OPCODES = {atomic_op.iadd: 12, atomic_op.fadd: 19, atomic_op.fmax: 22}
_MMA_TYPES = {
    dtypes.uint8: argument_type.U8,
    dtypes.int8: argument_type.S8,
    dtypes.bfloat16: argument_type.BF16,
    dtypes.float16: argument_type.FP16,
    dtypes.float32: argument_type.TF32,
}


def get_cache_hint(hint: cache_hint | str) -> int:
    """The number in ESIMD's `cache_hint`."""
    return as_member(cache_hint, hint, "hint").value


def get_data_size(size: data_size | str) -> int:
    """The number in ESIMD's `lsc_data_size`."""
    return as_member(data_size, size, "size").value


def get_memory_kind(kind: memory_kind | str) -> int:
    """The number in ESIMD's `lsc_memory_kind`."""
    return as_member(memory_kind, kind, "kind").value


def get_fence_op(op: fence_op | str) -> int:
    """The number in ESIMD's `lsc_fence_op`, which knows `flushl2` as `flushl3`."""
    return as_member(fence_op, op, "op").value


def get_fence_scope(scope: fence_scope | str) -> int:
    """The number in ESIMD's `lsc_scope`."""
    return as_member(fence_scope, scope, "scope").value


def get_atomic_op(op: atomic_op | str) -> int:
    """The number in ESIMD's `atomic_op`."""
    return _ESIMD_ATOMICS[as_member(atomic_op, op, "op")]


def get_atomic_opcode(op: atomic_op | str) -> int:
    """The opcode in an atomic message's descriptor. XeTLA builds that message for three operations only."""
    op = as_member(atomic_op, op, "op")
    if op not in _OPCODES:
        raise ValueError(f"op={op.name} has no opcode in XeTLA; use iadd, fadd or fmax")
    return _OPCODES[op]


def get_argument_type(kind: argument_type | str) -> int:
    """The number in ESIMD's `dpas_argument_type`."""
    kind = as_member(argument_type, kind, "kind")
    if kind > argument_type.TF32:
        raise ValueError(f"kind={kind.name} is not a DPAS operand type; use an integer type, BF16, FP16 or TF32")
    return kind.value if kind is argument_type.TF32 else kind.value + 1


def mma_argument_type(dtype: object) -> argument_type:
    """How DPAS reads elements of `dtype`, which is a NumPy type, its name or "tf32".

    DPAS can read float32 only as TF32, which drops 13 bits; a GEMM does so only under `precision="tf32"`.
    """
    if isinstance(dtype, str) and dtype == "tf32":
        return argument_type.TF32
    resolved = dtypes.as_dtype(dtype, "dtype")
    if resolved not in _MMA_TYPES:
        raise ValueError(f"dtype={resolved} has no DPAS form; use uint8, int8, bfloat16, float16 or tf32")
    return _MMA_TYPES[resolved]


def get_element_size_code(element: object) -> int:
    """0 to 3 for elements of 1, 2, 4 and 8 bytes, given by type or by size."""
    return element_size(element).bit_length() - 1


def get_execSize_code(lanes: int) -> int:
    """0 to 5 for 1, 2, 4, 8, 16 and 32 lanes."""
    return one_of(lanes, "lanes", (1, 2, 4, 8, 16, 32)).bit_length() - 1
