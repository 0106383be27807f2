"""The first boundary: what is compiled. Each folder of `targets/` has a `Backend`, which needs no device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from xetile.base import dtypes
from xetile.base.dtypes import BYTES, DType
from xetile.core.constants import Constants, Nominal, Pace
from xetile.core.views import WHOLE, Cuts, Runs, View
from xetile.core.workload import Workload

Shape = tuple[int, int]
Config: TypeAlias = Any  # that of `tuning`, which comes later
MainLoop: TypeAlias = Any  # and that of `group`


class Habits(NamedTuple):
    """How the operations around the main loop suit their work to a kind of processor."""

    counter: DType  # the width at which loops count fastest
    band: int  # rows of a finished tile that the registers can take through an epilogue at once; 0 for all
    groups_per_core: int  # that fill the device, in a reduction
    copy_block: int  # elements that a work-group copies
    box_block: int  # bytes of a box that it copies
    reduced_block: int  # elements that it reduces along rows
    gate_block: int  # elements of a GRU's state that it updates
    reduced_columns: int  # that it reduces down, in local memory
    least_side: int  # of a product that repays a place of its own in a batch
    row_block: int  # elements that it takes of a layer that works on rows; 1 for a single tile
    lane_words: int  # of 32 bits, that a lane may hold of a tiny product's matrices
    awaited_words: int = 0  # of a lane, that may be on their way at once where partial sums are added
    streams_from: float = float("inf")  # bytes from which a result is written past the caches
    window_bytes: int = 0  # of a pixel's channels, that a copy engine fetches at once for a convolution
    streamed_rows: int = 0  # up to which a main loop reads a wide B as fast as the memory gives it, with any loader
    broadcasts: bool = False  # a multiply-add can take one element from memory for all its lanes
    transposes: bool = False  # registers are transposed faster than their elements are gathered
    long_pieces: bool = False  # memory is walked several registers at a time, and is prefetched
    loads_runs: bool = False  # the emitter has `load_runs` and `store_runs`
    cuts_anywhere: bool = False  # no block message or run of a staged loop could cross the edge of a slice of K
    shares_tiny: bool = False  # a launch outweighs a tiny problem, so one slow kernel serves all types and layouts
    reciprocals: bool = False  # float32 has a fast `reciprocal`, and a slow division
    repacks: bool = False  # an operand that `wants_copy` may be copied first
    permutes: bool = False  # copies go through local memory, and are so fast that a contraction may make some
    leaner_tunes: tuple[dict[str, Any], ...] = ()  # for products that must do with ever less scratch memory


class LaunchShape(NamedTuple):
    """What a dispatch policy must know of a configuration's main loop."""

    members: int  # sub-groups that share a block
    sums: Shape  # the rows and the pitch that hold a block's partial sums
    at_once: int  # blocks that the device works on
    granule: int  # slices of K start at multiples of this
    step: int  # of K, under stream-K
    local_groups: bool = False  # local slices of K are work-groups, and not sub-groups of one
    blocks: bool = False  # partial sums move by block messages
    adds_apart: bool = False  # under k-slicing, a second launch adds them


@dataclass(frozen=True, repr=False)
class Backend(ABC):
    """A target: the facts about a device that change a kernel's code, and all that is written for it alone."""

    name: str
    lanes: int  # work-items in a sub-group
    width: int  # columns of a tile that one register holds
    register_bytes: int  # of one sub-group
    local_memory: int = 0
    max_sub_groups: int = 1  # in a work-group
    fp64: bool = True
    xmx: bool = False  # it has a matrix engine
    tf32: bool = False  # which takes tf32
    block_2d: bool = False
    lacks: tuple[str, ...] = ()  # fence operations and scopes: the compiler drops them, or aborts
    emulated: bool = False  # built-ins and dot products are replaced by models
    interpreted: str = ""  # the part whose machine code an interpreter runs in place of a device

    is_cpu: ClassVar[bool] = False  # for users' kernels
    habits: ClassVar[Habits]
    suffix: ClassVar[str]  # of a file of its code
    inspector: ClassVar[str] = ""  # the program behind `inspect`
    has_blocks = property(lambda self: self.block_2d, doc="Whether `takes_blocks` can be true.")
    copies_boxes = property(lambda self: self.habits.window_bytes > 0, doc="A copy engine feeds its main loop.")
    sub_group_limit = property(lambda self: self.max_sub_groups, doc="In a work-group of a user's kernel.")
    observer = property(lambda _: None, doc="Reads what an emulated kernel reports through a last array.")
    build_options = property(lambda _: "", doc="For the driver, with a kernel that takes all the registers.")
    proven_splits: ClassVar[tuple[DType, ...] | None] = None  # that are split by default; None if a trial decides
    near_bytes: ClassVar[float] = float("inf")  # of an allocation, from which a kernel must be built to be `far`
    longest_launch: ClassVar[float] = float("inf")  # seconds that a product may be expected to take in one piece

    def __repr__(self) -> str:  # part of a kernel's cache key, so a set must print in one order
        return repr({name: sorted(x) if isinstance(x, frozenset) else x for name, x in vars(self).items()})

    # Compiling

    @abstractmethod
    def stage(self, kernel: Callable[..., None], arguments: tuple[Any, ...], sub_groups: int) -> Any:
        """Runs the kernel's Python, which gives its `.source`."""

    @abstractmethod
    def binary(self, key: str, staged: Callable[[], Any]) -> bytes:
        """The SPIR-V or PTX of a staged kernel, from the kernel cache if that has it."""

    def bounds(self, sub_groups: int) -> Any:
        """What a kernel's code depends on of the size of its work-groups."""
        return None

    def options(self, code: bytes, far: bool = False) -> str:
        """The driver's, for this kernel. One that is `far` may reach any address from any of its arrays."""
        return ""

    def find_inspector(self) -> str | None:
        return None

    def inspect(self, code: bytes) -> Any:
        """What the vendor's offline compiler makes of a kernel."""
        raise ValueError(f"arch is {self.name!r}, which has no offline compiler; use a GPU")

    # Products

    def uses_engine(self, a: DType, b: DType, acc: DType, engine: str) -> bool:
        """Whether the matrix engine multiplies these types."""
        if not self.xmx or engine == "fpu":
            return False
        if acc == dtypes.int32:
            return {a, b} <= BYTES
        a, b = dtypes.widened(a, b)
        halves = a == b and a in dtypes.HALVES
        return acc == dtypes.float32 and (self.tf32 if engine == "tf32" else halves)

    def operand_types(self, a: DType, b: DType, acc: DType, engine: str = "xmx") -> tuple[DType, DType]:
        """What the operands are converted to before they are multiplied."""
        return dtypes.widened(a, b) if engine != "tf32" and self.uses_engine(a, b, acc, engine) else (acc, acc)

    def takes_blocks(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> bool:
        """Whether every tile of every matrix meets the rules of the target's wide accesses."""
        return False

    def alignment_of(self, view: View) -> int:
        """As a descriptor's `alignment`, where that changes the target's code."""
        return 0

    def can_map(self, view: View) -> bool:
        """Whether a copy engine can be given a map of these matrices."""
        return False

    def map_of(self, view: View, request: Any) -> Any:
        """The `MapOf` that a kernel has asked for."""
        raise NotImplementedError

    def wants_copy(self, view: View, role: str) -> bool:
        """Whether the main loop would read a copy of "a" or "b" faster, which is aligned and lies along K."""
        return not self.takes_blocks(view)

    def gather_reason(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> str:
        """The rule that it breaks, on a target that reports its gathers."""
        return ""

    def runs(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> Runs | None:
        """For a loader, where the target's main loop can use them."""
        return None

    def accesses(self, work: Workload, config: Config, reasons: tuple[str, ...]) -> dict[str, str]:
        """For a plan: how A, B and the result move, given the `gather_reason` of each."""
        return {}

    def has_whole_words(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> bool:
        """As a descriptor's `whole_words`, where that changes the target's code."""
        return False

    @property
    @abstractmethod
    def nominal(self) -> Nominal: ...

    @abstractmethod
    def configs(self, work: Workload, tune: dict[str, Any], machine: "Machine") -> list[Config]:
        """Those that honour `tune`, best first: the cost model lives here."""

    def shortlist(self, work: Workload, machine: "Machine") -> list[Config]:
        """The first of `configs` with no tune keys, where only the best is wanted."""
        return self.configs(work, {}, machine)

    @abstractmethod
    def neighbours(self, tune: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """For the autotuner: single steps from a configuration, in what the cost model keeps fixed."""

    @abstractmethod
    def launch_shape(self, work: Workload, config: Config, machine: "Machine") -> LaunchShape: ...

    @abstractmethod
    def main_loop(
        self, work: Workload, config: Config, machine: "Machine", arena: Any, pieces: int, blocks: tuple[bool, bool]
    ) -> tuple[MainLoop, Any]:
        """And the `Workers` that run it on so many pieces of work. `blocks` is `takes_blocks` of A and of B."""

    def operand(self, surface: Any, place: int, work: Workload, config: Config) -> Any:
        """The loader or the writer of `work.plain[place]`, which the main loop may have a better one for."""
        return surface

    @abstractmethod
    def inner_loop(self, work: Workload, members: int | None, tune: dict[str, Any]) -> tuple[MainLoop, Shape]:
        """A main loop for a user's kernel, and the block that it takes at once. None leaves the sub-groups open."""

    @abstractmethod
    def sparse_config(self, work: Workload, machine: "Machine") -> Config:
        """For the block-sparse kernel, which gathers its result as well as both factors."""

    @abstractmethod
    def weight_format(self, dtype: DType, n: int) -> tuple[int, int]:
        """How many rows of packed weights share a word, and the columns of a panel."""

    @abstractmethod
    def panels(self, base: Any, width: int, rows: int, count: int, bytewise: bool) -> Any:
        """The `Paneled` that reads and writes such weights. A matrix engine may take `bytewise` ones as they are."""

    @abstractmethod
    def peak(self, dtype: DType, machine: "Machine") -> tuple[Any, int]:
        """A launch, over an array "x" of 128 by 64 zero sums, of nothing but products; and its operations."""

    # Layers

    @abstractmethod
    def attention(self, call: Any) -> None:
        """Launches the target's kernels for an `Attention` of `kernels`."""

    def stores_scores(self, call: Any, can_split: bool) -> bool:
        """Whether plain products are faster than those kernels, although the scores must then go through memory."""
        return False

    @abstractmethod
    def attention_backward_tilings(self, call: Any) -> Any:
        """The `Tilings` of `kernels/attention_backward.py`."""

    @abstractmethod
    def split_attention_tiling(self, depth: int, width: int) -> Any:
        """The `Tiling` for bfloat16 parts of q and v with so many columns. Its queries and keys divide 128."""

    def convolves(self, x: View, w: View, across: Any) -> bool:
        """Whether it has a faster way than a product for these images and filters, with this `Slide` along a row."""
        return False

    def convolution(self, x: View, w: View, down: Any, across: Any, out: Any, machine: "Machine") -> Any:
        """The `Launch` of that way. The writer `out` has a row for each pixel."""
        raise NotImplementedError

    @abstractmethod
    def row_tiling(self, rows: int, cols: int, dtype: DType, is_turned: bool, held: int, cores: int) -> Any:
        """The `Tiling` of a layer of `kernels/rows.py` that holds so many tiles. A turned matrix is column-major."""

    @abstractmethod
    def column_tiling(self, rows: int, cols: int, dtype: DType, is_turned: bool, cores: int) -> Any:
        """The same, for a reduction of each column."""

    @abstractmethod
    def softmax_product_tile(self, m: int, n: int, k: int, dtype: DType, cores: int) -> tuple[int, int, int] | None:
        """The rows, the columns and the step of a product with a softmax, unless separate launches are faster."""

    def mlp_tile(self, rows: int, inputs: int, outputs: int, dtype: DType, cores: int) -> tuple[int, ...] | None:
        """The `sizes` of the MLP's kernel, unless two products are faster."""
        return None


@dataclass(frozen=True, eq=False)
class Machine:
    """A device as the planner sees it."""

    target: Backend
    cores: int
    cache_bytes: int  # a CPU core's second-level cache
    identity: str  # device and driver, as the tuning file names them
    constants: Constants | None = None  # in place of the cost model's own
    memory_speed: float = 1.0  # over that of the device that the cost model was written for

    @property
    def pace(self) -> Pace:
        pace = self.target.nominal.pace(self.cores, self.constants)
        return pace if self.constants else pace._replace(traffic=1 / self.memory_speed)
