"""The few constants that tie a cost model, which counts cycles, to the speed of one device."""

from typing import NamedTuple

from xetile.base.dtypes import DType


class Constants(NamedTuple):
    """As the tuning file keeps them."""

    peak: float  # operations a second, in the type of the model's `Nominal`
    bandwidth: float  # bytes a second at which products get their operands from memory
    launch: float  # seconds


class Pace(NamedTuple):
    """The same, as a cost model uses them."""

    cores: int
    hertz: float = 1e9
    traffic: float = 1.0  # how many times the nominal cycles it takes to move a byte
    launch: float = 0.0

    def seconds(self, cycles: float) -> float:
        return self.launch + cycles / self.hertz


class Nominal(NamedTuple):
    """What a cost model assumes of a device that has not been calibrated."""

    dtype: DType
    operations: float  # of a core in a cycle
    fetched: float  # bytes from memory, for a core in a cycle
    hertz: float
    launch: float

    def constants(self, pace: Pace) -> Constants:
        cycles = pace.cores * pace.hertz
        return Constants(self.operations * cycles, self.fetched * cycles / pace.traffic, pace.launch)

    def pace(self, cores: int, constants: Constants | None) -> Pace:
        if constants is None:
            return Pace(cores, self.hertz, 1.0, self.launch)
        cycles = constants.peak / self.operations
        return Pace(cores, cycles / cores, self.fetched * cycles / constants.bandwidth, constants.launch)
