"""What ptxas, NVIDIA's assembler, makes of a kernel. The driver does the same at run time, so users need none."""

import os
import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_ALL_LOCAL = 228 << 10  # bytes of a multiprocessor, of which the driver keeps a little for each work-group


class Report(NamedTuple):
    """Sizes are in bytes."""

    registers: int  # of a lane, at the launch
    spill_size: int
    stack_size: int
    local_size: int
    log: str
    assembly: str = ""  # the PTX

    def __str__(self) -> str:
        return "\n".join(f"{name}: {figure}" for name, figure in self.figures.items())

    @property
    def figures(self) -> dict[str, str]:
        sizes = {"spill": self.spill_size, "private memory": self.stack_size, "local memory": self.local_size}
        return {"registers": str(self.registers)} | {name: f"{size} bytes" for name, size in sizes.items()}


class Needs(NamedTuple):
    """What a launch must give a kernel. The first line of its PTX has these numbers."""

    local_bytes: int
    warps: int
    resident: int  # of a persistent kernel, the work-groups on a multiprocessor; 0 for any other
    cluster: int

    @classmethod
    def of(cls, ptx: bytes) -> "Needs":
        return cls(*map(int, re.findall(rb"\d+", ptx[: ptx.index(b"\n")])))

    def __str__(self) -> str:
        return "// " + ", ".join(f"{name}: {value}" for name, value in self._asdict().items())

    def spread(self, groups: int, cores: int) -> int:
        """The local memory to ask for, so that no multiprocessor can take more than its share of few work-groups.

        A kernel starts while the one before it ends, and the first multiprocessors to be free would take all they can.
        """
        share = -(-groups // cores)
        is_sparse = share < self.resident and self.cluster == 1 and 8 * groups > cores
        return max(self.local_bytes, _ALL_LOCAL // (share + 1) if is_sparse else 0)

    @property
    def most_local_bytes(self) -> int:
        return self.spread(1, 1)

    def grid(self, groups: int, cores: int) -> int:
        """The work-groups that the card runs for those of a launch."""
        return min(groups, cores * self.resident // self.cluster * self.cluster) if self.resident else groups


def find_ptxas() -> str | None:
    """That of the nvidia-cuda-nvcc-cu12 package, or else one on PATH."""
    folders = [str(x.locate_file("nvidia/cuda_nvcc/bin")) for x in metadata.distributions(name="nvidia-cuda-nvcc-cu12")]
    return shutil.which("ptxas", path=os.pathsep.join([*folders, *os.get_exec_path()]))


def assemble(ptx: bytes) -> Report:
    if (ptxas := find_ptxas()) is None:
        raise RuntimeError("ptxas is not on PATH; install it with pip install nvidia-cuda-nvcc-cu12")
    with tempfile.TemporaryDirectory(prefix="xetile-ptxas-") as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx)
        done = subprocess.run(
            [ptxas, "-arch=sm_90a", "-v", "kernel.ptx"], cwd=folder, capture_output=True, text=True, check=False
        )
    if done.returncode:
        raise RuntimeError(f"ptxas failed (exit status {done.returncode}):\n{done.stderr}")
    figures = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame")
    registers, spill, stack = (max(map(int, re.findall(figure, done.stderr))) for figure in figures)
    return Report(registers, spill, stack, Needs.of(ptx).local_bytes, done.stderr, ptx.decode())
