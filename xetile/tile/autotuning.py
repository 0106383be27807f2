"""`@tile.autotune`: chooses among a kernel's configurations by timing them, once for each kind of call."""

import contextlib
import functools
import hashlib
import inspect
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from xetile.compiler.sources import digest, with_callees
from xetile.core import Operands
from xetile.core.device import compiling
from xetile.core.public import unplanned
from xetile.tile import binding
from xetile.tile.errors import KernelError
from xetile.tile.jit import Kernel, as_grid
from xetile.tile.reports import CheckError
from xetile.tile.trials import Trials
from xetile.tuning import store

Config = dict[str, Any]


def _text(x: Any) -> str:
    """The same in every process."""
    if isinstance(x, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_text(y)}" for key, y in x.items())) + "}"
    if inspect.isfunction(x):
        return " ".join([x.__qualname__, *map(digest, with_callees(x))])
    return re.sub(r" at 0x\w+", "", repr(x))


class TunedKernel:
    """Made by `autotune`. `config` is the configuration of its last launch."""

    def __init__(
        self, kernel: Kernel, configs: list[Config], key: tuple[str, ...] | None, tolerance: float | None
    ) -> None:
        self._kernel, self._configs, self._key, self._tolerance = kernel, configs, key, tolerance
        self._labels = [_text(config) for config in configs]
        self._labels = [x + f" {at}" * (x in self._labels[:at]) for at, x in enumerate(self._labels)]
        self._chosen: dict[Any, Config] = {}
        self._lock, self.config = threading.RLock(), configs[0]
        functools.update_wrapper(self, kernel._fn, updated=())

    def __call__(self, *_: Any, **__: Any) -> None:
        self._kernel()

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """`grid` may be a function, which gets a dict of the arguments and the configuration."""
        return functools.partial(self._run, grid)

    def _bound(self, args: tuple[Any, ...], options: Config, config: Config) -> Config:
        if twice := next((name for name in config if name in options), None):
            raise TypeError(f"{twice} is set by the kernel's configurations; leave it out of the call")
        options = options | config
        sub_groups = options.pop("sub_groups", self._kernel._sub_groups)
        return dict(self._kernel._bind(args, options).arguments) | {"sub_groups": sub_groups}

    def _grid(self, grid: Any, args: tuple[Any, ...], options: Config, config: Config) -> Any:
        return grid(self._bound(args, options, config)) if callable(grid) else grid

    def _launch(self, grid: Any, args: tuple[Any, ...], options: Config, config: Config) -> None:
        self._kernel[self._grid(grid, args, options, config)](*args, **options, **config)

    def _writes_by_address(self, grid: Any, args: tuple[Any, ...], options: Config) -> bool:
        """Whether a configuration writes to memory that could not be put back between its runs."""
        for config in self._configs:
            with contextlib.suppress(KernelError, ValueError):  # the trials tell of these
                empty = [0 for _ in as_grid(self._grid(grid, args, options, config))]  # it compiles, and runs nothing
                self._launch(empty, args, options, config)
        return self._kernel._writes_by_address

    def _kind_of_call(self, arguments: Config) -> tuple[Operands, str]:
        data, parts = Operands(), []
        for name, x in (arguments | self._kernel._captured()).items():
            if name not in self._configs[0]:
                known, described = len(data.arrays), self._kernel._described(name, x, data)
                arrays = [y.view("") for y in list(data.arrays.values())[known:]]
                sized = [
                    (y.shape, y.strides) if self._key is None or name in self._key else len(y.shape) for y in arrays
                ]
                value = (
                    _text(x)
                    if not arrays and (name in (self._key or ()) or isinstance(described, binding.Fixed))
                    else ""
                )
                parts.append(f"{name}={value}" + " ".join(f"{y.dtype} {z}" for y, z in zip(arrays, sized, strict=True)))
        if data.device is None:
            raise TypeError(f"kernel {self._kernel._fn.__name__} has no array to tell its device; pass at least one")
        return data, ", ".join(parts)

    def _timed(self, launch: Callable[[Config], None], data: Operands, known: Mapping[str, Any]) -> dict[str, Any]:
        trials, found, faults, checked = Trials(data, self._tolerance), dict[str, Any](), list[Any](), False
        try:
            for label, config in zip(self._labels, self._configs, strict=True):
                if checked and label in known:
                    continue
                run, found[label] = functools.partial(launch, config), None
                try:
                    if (name := trials.fault(run)) is not None:
                        raise CheckError(f"its {name} differs from that of the first configuration")
                except (KernelError, CheckError, ValueError) as error:
                    faults.append((label, error))
                else:
                    found[label], checked = trials.seconds(run), True
        finally:
            trials.restore()
        if not checked:
            raise faults[0][1]
        for label, fault in faults:
            warnings.warn(f"autotune leaves out {label}: {fault}", RuntimeWarning, stacklevel=7)
        return found

    def _choose(self, grid: Any, args: tuple[Any, ...], options: Config, data: Operands, call: str) -> Config:
        fn, device = self._kernel._fn, data.device.machine.identity
        version = hashlib.sha256(" ".join([*map(digest, with_callees(fn)), self._labels[0]]).encode()).hexdigest()[:12]
        known = store.kernel_timings(device, call := f"{fn.__qualname__} {version} ({call})")
        if not compiling.get() and not known.keys() >= set(self._labels):
            if self._writes_by_address(grid, args, options):
                message = "autotune takes the first configuration, since it cannot undo a write to a bare address"
                warnings.warn(message, RuntimeWarning, stacklevel=6)
                return self._configs[0]
            found = self._timed(functools.partial(self._launch, grid, args, options), data, known)
            known |= found
            if data.device.has_real_times:
                store.record_kernel(device, call, found)
        timed = [(seconds, at) for at, label in enumerate(self._labels) if (seconds := known.get(label)) is not None]
        return self._configs[min(timed, default=(0, 0))[1]]

    @unplanned
    def _config_for(self, grid: Any, args: tuple[Any, ...], options: Config) -> Config:
        data, call = self._kind_of_call(self._bound(args, options, self._configs[0]))
        if (config := self._chosen.get(place := (data.device.machine, call))) is None:
            with self._lock:
                config = self._chosen[place] = self._choose(grid, args, options, data, call)
        return config

    def _run(self, grid: Any, /, *args: Any, **options: Any) -> None:
        config = self._config_for(grid, args, options)
        self.config = config
        self._launch(grid, args, options, config)

    def compile(self, arch: str, grid: Any, /, *args: Any, **options: Any) -> Any:
        """As `Kernel.compile`, with the configuration of the last launch, or else the first."""
        grid = self._grid(grid, args, options, self.config)
        return self._kernel.compile(arch, grid, *args, **options, **self.config)


def autotune(
    configs: Iterable[Mapping[str, Any]], key: Iterable[str] | None = None, *, tolerance: float | None = None
) -> Callable[[Any], TunedKernel]:
    """Goes above `@tile.kernel`. Each configuration is a dict of some of the kernel's arguments, or `sub_groups`.

    They are timed for each new value, or shape and strides, of the arguments that `key` names: by default, of all
    arrays. One whose results differ from the first's is left out. Floats may differ by the share `tolerance`.
    """
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(x, Mapping) and x.keys() == listed[0].keys() for x in listed):
        raise TypeError(f"configs is {configs!r}; pass dicts with the same keys, as in [{{'m': 16}}, {{'m': 32}}]")
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise ValueError(f"tolerance is {tolerance!r}; use a number of 0 or more, or None")
    if key is not None and not isinstance(key, Iterable):
        raise TypeError(f"key is a {type(key).__name__}; list the names of arguments, as in key=['a', 'n']")
    names = None if key is None else (key,) if isinstance(key, str) else tuple(key)

    def decorate(kernel: Any) -> TunedKernel:
        if not isinstance(kernel, Kernel):
            raise TypeError("tile.autotune takes a kernel; put @tile.kernel below it")
        parameters = [*kernel._signature.parameters, "sub_groups"]
        for argument, given in ("configs", listed[0]), ("key", names or ()):
            if strangers := [name for name in given if name not in parameters]:
                raise ValueError(f"{argument} names {strangers[0]!r}, which the kernel lacks; use one of {parameters}")
        return TunedKernel(kernel, [dict(x) for x in listed], names, tolerance)

    return decorate
