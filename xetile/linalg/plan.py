"""Plans: a GEMM that has been checked, configured and compiled, for use on further arrays of the same kind."""

from collections.abc import Sequence
from typing import Any, Self

from xetile.core.public import planned_with, without_writes
from xetile.linalg import execution
from xetile.linalg.gemm import describe
from xetile.linalg.steps import operations
from xetile.tuning.keys import normalize


class Plan:
    """Made by `plan_gemm`. Printing it shows the problem, the configuration and the reason for it."""

    def __init__(self, a: Any, b: Any, options: dict[str, Any]) -> None:
        self._problem, self._asked, data = without_writes(describe, a, b, **options)
        self._schedule = execution.prepare(self._problem, self._asked, data.device).schedule
        tune = normalize(options["tune"])
        self._keys, self._token = dict(tune), object()  # which stands for the plan in a call's signature
        epilogue = operations(tune.pop("epilogue_policy", None) or options["epilogue"])
        self._options = options | {
            "out": None,
            "out_dtype": self._problem.out.dtype,
            "tune": tune,
            "epilogue": epilogue,
        }

    @property
    def tune(self) -> dict[str, Any]:
        """The configuration, which `gemm` takes as `tune`."""
        return self._keys | self._schedule.keys

    @property
    def target(self) -> str:
        """What the kernel was lowered for: "cpu", "pvc", "bmg", "dg2", "mtl" or "sm_90"."""
        return self._schedule.machine.target.name

    def __call__(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        alpha: complex | None = None,
        beta: complex | None = None,
        epilogue: Any = None,
        out: Any = None,
    ) -> Any:
        """Runs on arrays of the planned shapes and types. An argument left out, except `out`, is the planned one."""
        given = {"c": c, "alpha": alpha, "beta": beta, "epilogue": epilogue, "out": out}
        options = self._options | {key: x for key, x in given.items() if x is not None}
        return _call_plan(self, a, b, options["c"], options["alpha"], options["beta"], options["epilogue"], out)

    def _split(self) -> tuple[object, tuple[()]]:
        return self._token, ()

    def _joined(self, parts: Sequence[Any]) -> Self:
        return self

    def _describe(self, a: Any, b: Any, options: dict[str, Any]) -> execution.Call:
        given = options["out"] is not None
        problem, tune, data = describe(a, b, **options | {"out_dtype": None} if given else options)
        old = self._problem
        for planned, view in (old.a, problem.a), (old.b, problem.b), (old.out, problem.out):
            if (view.dtype, view.shape) != (planned.dtype, planned.shape):
                raise ValueError(
                    f"{view.name} is {view.dtype} of shape {view.shape}, but the plan is for {planned.dtype} of shape "
                    f"{planned.shape}; make another plan, or call xt.gemm"
                )
        if problem == old and data.device.machine is self._schedule.machine:  # whatever has been tuned since
            tune = self._asked | self._schedule.keys
        return problem, tune, data

    def __str__(self) -> str:
        return self._schedule.summary(self._asked)

    __repr__ = __str__


@planned_with("alpha", "beta")
def _call_plan(plan: Plan, a: Any, b: Any, c: Any, alpha: Any, beta: Any, epilogue: Any, out: Any) -> Any:
    options = plan._options | {"c": c, "alpha": alpha, "beta": beta, "epilogue": epilogue, "out": out}
    return execution.product(plan._describe(a, b, options), out)


def plan_gemm(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: complex = 1,
    beta: complex = 1,
    epilogue: Any = (),
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    tune: Any = None,
) -> Plan:
    """Checks, configures and compiles `gemm` with these arguments, and computes nothing."""
    names = "c", "alpha", "beta", "epilogue", "out", "out_dtype", "precision", "tune"
    return Plan(a, b, dict(zip(names, (c, alpha, beta, epilogue, out, out_dtype, precision, tune), strict=True)))
