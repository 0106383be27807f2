"""The words that all rooms share, and the two boundaries: `Backend` and `Device`. Private."""

from xetile.core.arguments import Buffer, MapOf, Number, Parameters, Size, Stride, flatten, substitute, type_of
from xetile.core.backend import Backend, Habits, LaunchShape, Machine
from xetile.core.device import Device, Launcher
from xetile.core.home import IMPORTED
from xetile.core.integers import SIZE_LIMIT, cdiv, lesser, next_power_of_two, round_up
from xetile.core.launch import COUNTERS, ENTRY, KEPT, SCRATCH, Launch
from xetile.core.operands import Operands
from xetile.core.tensor import Tensor
from xetile.core.views import ALIGNMENT, COL_MAJOR, ROW_MAJOR, STRIDED, WHOLE, Cuts, Runs, View, layout_of
from xetile.core.workload import Workload
