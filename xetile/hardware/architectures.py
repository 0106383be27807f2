"""The targets that kernels are lowered for, and the table that maps a device to one."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Target:
    """Everything about a device that changes a kernel's code."""

    name: str
    lanes: int  # work-items in a sub-group
    width: int  # columns of a tile that one register holds
    register_bytes: int  # of one sub-group
    local_memory: int = 0
    max_sub_groups: int = 1  # in a work-group
    fp64: bool = True
    xmx: bool = False
    tf32: bool = False
    block_2d: bool = False
    block_1d: bool = False
    intel: bool = False  # may be handed Intel's own built-ins and the large register file
    lacks: tuple[str, ...] = ()  # fence operations and scopes: the compiler drops them, or aborts
    dots: frozenset[str] = frozenset()  # a CPU's dot-product instructions, by operand type
    spare_loads: bool = False  # a CPU whose products gain from the register tile with the fewest loads
    emulated: bool = False  # built-ins and dot products are replaced by models

    @property
    def is_cpu(self) -> bool:
        return self.lanes == 1

    def __str__(self) -> str:
        if self.is_cpu:
            traits = [
                "AVX-512" if self.width == 16 else "AVX2",
                *(f"{kind} dot products" for kind in sorted(self.dots)),
            ]
        else:
            traits = [
                f"{self.lanes} lanes",
                "DPAS" if self.xmx else "FMA",
                "2D block IO" if self.block_2d else "gathers",
            ]
        return f"{self.name} ({', '.join(traits + ['emulated on the CPU'] * self.emulated)})"

    def __repr__(self) -> str:  # part of a kernel's cache key, so the set must print in one order
        return f"Target({ {**vars(self), 'dots': sorted(self.dots)} })"


@dataclass(frozen=True)
class DeviceRecord:
    """What a driver says about a device."""

    name: str
    driver: str
    is_gpu: bool
    compute_units: int
    pci_id: int = 0  # of an Intel GPU
    fp64: bool = True
    local_memory: int = 64 << 10
    max_work_group_size: int = 1024
    cache_bytes: int = 1 << 20
    cpu_flags: frozenset[str] = frozenset()


_SYSTEM = "system", "sysacq"
AVX2 = Target("cpu", 1, 8, 16 * 32, local_memory=256 << 10, dots=frozenset({"int16"}))
AVX512 = replace(AVX2, width=16, register_bytes=32 * 64, dots=frozenset({"bf16", "int8", "int16"}))
PVC = Target("pvc", 16, 16, 256 * 64, 128 << 10, 32, xmx=True, tf32=True, block_2d=True, intel=True)
BMG = replace(PVC, name="bmg", lacks=("discard", *_SYSTEM))
DG2 = Target("dg2", 8, 8, 256 * 32, 64 << 10, 64, fp64=False, xmx=True, block_1d=True, intel=True, lacks=_SYSTEM)
MTL = Target("mtl", 16, 16, 256 * 32, 64 << 10, 32, intel=True, lacks=_SYSTEM)
PLAIN = replace(MTL, register_bytes=128 * 32, intel=False, lacks=())

GPUS = {target.name: target for target in (PVC, BMG, DG2, MTL)}
XE_CORES = {"pvc": 64, "bmg": 20, "dg2": 32, "mtl": 8}  # of each family's largest common part

_PCI_IDS: tuple[tuple[Target, tuple[int, ...]], ...] = (
    (PVC, (*range(0x0BD5, 0x0BDC), 0x0B69, 0x0B6E)),
    (replace(PVC, tf32=False), (0x0BD0,)),
    (replace(PVC, xmx=False, tf32=False), (0x0BD4,)),
    (DG2, (*range(0x4F80, 0x4F89), *range(0x5690, 0x56C3), 0x7D51, 0x7DD1)),
    (MTL, (0x7D40, 0x7D41, 0x7D45, 0x7D55, 0x7D67, 0x7DD5)),
    (BMG, (0xE202, 0xE209, *range(0xE20B, 0xE20E), *range(0xE210, 0xE213), 0xE215, 0xE216, *range(0xE220, 0xE224))),
    (BMG, (0x6420, 0x64A0, 0x64B0, *range(0xB080, 0xB088), 0xB08F, 0xB090, 0xB0A0, 0xB0B0, 0xFD80, 0xFD81)),
)
_CPU_DOTS = {"int16": "avx2", "int8": "avx512_vnni", "bf16": "avx512_bf16"}


def target_for(device: DeviceRecord) -> Target:
    """A GPU that is not in the table takes the plain path: a driver may abort on a built-in that its device lacks."""
    if device.is_gpu:
        return fit(next((target for target, ids in _PCI_IDS if device.pci_id in ids), PLAIN), device)
    family = AVX512 if {"avx512f", "avx512bw"} <= device.cpu_flags else AVX2
    dots = frozenset(kind for kind in family.dots if _CPU_DOTS[kind] in device.cpu_flags)
    return replace(family, dots=dots, spare_loads=family is AVX512 and "intel" in device.name.lower())


def fit(target: Target, device: DeviceRecord) -> Target:
    """A GPU target within the limits that its device reports."""
    work_items = device.max_work_group_size // (2 if target.intel and target.lanes == 16 else 1)
    return replace(
        target,
        fp64=device.fp64,
        local_memory=min(target.local_memory, device.local_memory),
        max_sub_groups=max(1, min(target.max_sub_groups, work_items // target.lanes)),
    )


def cores_of(device: DeviceRecord, target: Target) -> int:
    """CPU cores, or Xe cores: a GPU's driver counts vector engines."""
    if target.is_cpu:
        return device.compute_units
    if not device.is_gpu:
        return XE_CORES[target.name]
    return max(1, device.compute_units // (8 if target.block_2d else 16))
