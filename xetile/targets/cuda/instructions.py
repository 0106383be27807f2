"""PTX for the main loop, over the tile language's scalars. It needs no LLVM until a kernel is staged."""

from typing import TYPE_CHECKING, Any

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter
from xetile.compiler.operations import where
from xetile.compiler.values import Scalar, scalar

if TYPE_CHECKING:
    from xetile.targets.cuda.emitter import Cuda

ROW = 128  # bytes of a row in local memory: the span of the widest swizzle
TURNS, HELPERS, WORKERS = 10, 14, 15  # the numbers of our own barriers; turns may take four
ARRIVE = "mbarrier.arrive.shared::cta.b64 _, [$0]"
_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "int8": "s8", "uint8": "u8", "int32": "s32"}
_NAMES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float64": "f64"}


def cuda() -> "Cuda":
    emit: Cuda = emitter()  # type: ignore[assignment]
    return emit


def type_name(dtype: DType) -> str:
    return _NAMES[dtype.name]


def type_names(sums: DType, a: DType, b: DType, *more: DType) -> str:
    """As the tensor cores' instructions spell them."""
    operands = (_NAMES[x.name].replace("f32", "tf32") for x in (a, b))
    return ".".join([_NAMES[sums.name], *operands, *(_NAMES[x.name] for x in more)])


def is_double_product(shape: tuple[int, int], depth: int, sums: DType, engine: str) -> bool:
    """Whether `mma.sync` takes it in float64, which it does exactly as multiply-adds would."""
    return sums == dtypes.float64 and engine != "fpu" and min(shape) >= 8 and depth % 8 == 0


def ptx(text: str, *values: Any) -> None:
    """`$0` and on name the values."""
    cuda().code.ptx(text, [scalar(x).register for x in values])


def word(text: str, *values: Any) -> Scalar:
    """`$0` is the result, and the values follow."""
    registers = [scalar(x).register for x in values]
    return Scalar(dtypes.int32, cuda().code.ptx(text, registers, [scalar(0).register.type])[0])


def from_local_memory(address: Scalar, further: int, dtype: DType) -> Scalar:
    """Each lane's own element. A byte comes as a word."""
    text, dtype = f"ld.shared.b{8 * dtype.itemsize} $0, [$1+{further}];", dtype if dtype.itemsize > 1 else dtypes.int32
    return Scalar(dtype, cuda().code.ptx(text, [address.register], [scalar(0, dtype).register.type])[0])


def pure_word(text: str, *values: Any) -> Scalar:
    """As `word`, for arithmetic that may be moved or left out."""
    return Scalar(dtypes.int32, cuda().code.pure(text, scalar(0).register.type, *(scalar(x).register for x in values)))


def masked(x: Scalar, mask: int, others: int) -> Scalar:
    """`x & mask | others` in one instruction. The assembler would take two."""
    return pure_word("lop3.b32 $0, $1, $2, $3, 0xEA;", x, mask, others)


def once(*texts: str) -> str:
    """Instructions that one lane carries out for its warp. It is always the same lane."""
    return f"{{ .reg .pred one; elect.sync _|one, -1; {' '.join(f'@one {text};' for text in texts)} }}"


def wait(barrier: Any, parity: Any) -> None:
    """Until the barrier's phase of this parity is over."""
    ptx("{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra WAIT; }", barrier, parity)


def publish() -> None:
    """Puts the warp's loads and stores in local memory before what the copy engine and the tensor cores do next."""
    ptx("fence.proxy.async.shared::cta; bar.warp.sync -1;")


class Cell:
    """A variable that lasts through all of a kernel's loops. It starts as 0."""

    def __init__(self) -> None:
        code = cuda().code
        self._place = cuda().private_memory(1, dtypes.int32)
        with code.goto_entry_block():
            self.write(0)

    def read(self) -> Scalar:
        return Scalar(dtypes.int32, cuda().code.read(self._place))

    def write(self, value: Any) -> None:
        cuda().code.write(self._place, scalar(value).register)


class Counter(Cell):
    """It counts round and round."""

    def __init__(self, period: int) -> None:
        super().__init__()
        self._period = period

    def take(self) -> Scalar:
        count = self.read()
        self.write(where(count == self._period - 1, 0, count + 1))
        return count
