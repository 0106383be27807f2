"""That calibration mends a cost model: `python bench/calibration.py`, on the default device, which may be a card.

The constants are set wrong, and then fitted. Both models choose the configuration of products that the fit has not
seen, and guess their times.
"""

import statistics
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from xetile.core.constants import Constants
from xetile.linalg.autotune import calibration
from xetile.runtime.devices import default_device

SIZES = (1536, 1536, 1536), (512, 3072, 768), (128, 4096, 4096), (32, 2048, 8192), (2000, 200, 3000), (256, 256, 16384)
WRONG = {"bandwidth": (1, 1 / 30, 1), "peak": (1 / 30, 1, 1), "all three": (10, 100, 50)}  # factors


def main() -> None:
    device = default_device()
    machine, nominal = device.machine, device.machine.target.nominal
    own, measured = nominal.constants(machine.pace), list(calibration.samples(device))

    def judged(constants: Constants) -> tuple[float, list[float]]:
        planned = replace(machine, constants=constants)
        samples = [calibration.timed(sizes, nominal.dtype, device, planned) for sizes in SIZES]
        return calibration.error(samples, machine, constants), [sample.seconds for sample in samples]

    print(f"{machine.identity}\n{'constants':24}{'a guess is off by':>20}{'time over the fitted':>24}")
    for name, factors in {"none": (1, 1, 1), **WRONG}.items():
        wrong = Constants(*(x * factor for x, factor in zip(own, factors, strict=True)))
        fitted = calibration.fit(measured, replace(machine, constants=wrong))
        (before, slow), (after, fast) = judged(wrong), judged(fitted)
        ratio = statistics.geometric_mean(x / y for x, y in zip(slow, fast, strict=True))
        print(f"{'wrong: ' + name:24}{f'{before:.2f}, then {after:.2f}':>20}{ratio:24.2f}", flush=True)


if __name__ == "__main__":
    main()
