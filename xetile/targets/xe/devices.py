"""The Xe families, and the table that maps a device to one."""

from dataclasses import replace

from xetile.core import Machine
from xetile.targets.xe.backend import XeBackend

_SYSTEM = "system", "sysacq"
PVC = XeBackend("pvc", 16, 16, 256 * 64, 128 << 10, 32, xmx=True, tf32=True, block_2d=True, intel=True)
BMG = replace(PVC, name="bmg", lacks=("discard", *_SYSTEM))
DG2 = XeBackend("dg2", 8, 8, 256 * 32, 64 << 10, 64, fp64=False, xmx=True, block_1d=True, intel=True, lacks=_SYSTEM)
MTL = XeBackend("mtl", 16, 16, 256 * 32, 64 << 10, 32, intel=True, lacks=_SYSTEM)
PLAIN = replace(MTL, register_bytes=128 * 32, intel=False, lacks=())

GPUS = {target.name: target for target in (PVC, BMG, DG2, MTL)}
# The parts whose machine code can be interpreted, by ocloc's names.
PARTS = GPUS | {"arl-h": DG2} | dict.fromkeys(("lnl-m", "ptl", "nvl-s", "nvl-p", "cri"), BMG)
XE_CORES = {"pvc": 64, "bmg": 20, "dg2": 32, "mtl": 8}  # of each family's largest common part

_PCI_IDS: tuple[tuple[XeBackend, tuple[int, ...]], ...] = (
    (PVC, (*range(0x0BD5, 0x0BDC), 0x0B69, 0x0B6E)),
    (replace(PVC, tf32=False), (0x0BD0,)),
    (replace(PVC, xmx=False, tf32=False), (0x0BD4,)),
    (DG2, (*range(0x4F80, 0x4F89), *range(0x5690, 0x56C3), 0x7D51, 0x7DD1)),
    (MTL, (0x7D40, 0x7D41, 0x7D45, 0x7D55, 0x7D67, 0x7DD5)),
    (BMG, (0xE202, 0xE209, *range(0xE20B, 0xE20E), *range(0xE210, 0xE213), 0xE215, 0xE216, *range(0xE220, 0xE224))),
    (BMG, (0x6420, 0x64A0, 0x64B0, *range(0xB080, 0xB088), 0xB08F, 0xB090, 0xB0A0, 0xB0B0, 0xFD80, 0xFD81)),
    (BMG, (*range(0xD740, 0xD746), 0xD74A, 0xD74B, *range(0xD750, 0xD758), 0xD75F)),  # Nova Lake
    (BMG, tuple(range(0x674C, 0x6751))),  # Crescent Island
)


def target_for(pci_id: int) -> XeBackend:
    """A GPU that is not in the table takes the plain path: a driver may abort on a built-in that its device lacks."""
    return next((target for target, ids in _PCI_IDS if pci_id in ids), PLAIN)


def machine(name: str) -> Machine:
    return Machine(GPUS[name], XE_CORES[name], 0, f"no device, {name}")
