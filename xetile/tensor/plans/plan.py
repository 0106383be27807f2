"""Plans: an operation that is fixed but for its data, its scalars and its workspace."""

import math
from dataclasses import dataclass, field
from typing import Any

from xetile.base.checks import in_range
from xetile.core.public import planned, unplanned
from xetile.layout.views import NullTensorView
from xetile.tensor.enums import WorkspacePreference, member
from xetile.tensor.plans.context import Context, PlanPreference
from xetile.tensor.plans.executors import Executor, executor_for
from xetile.tensor.plans.operations import OperationDescriptor
from xetile.tensor.plans.recipes import least_workspace

_TRIED = 8  # kernels whose workspaces the largest estimate covers


@dataclass
class _Entry:
    """What the cache keeps for an operation: by kernel rank, its executors and their times."""

    executors: dict[int, Executor] = field(default_factory=dict)
    seconds: dict[int, float] = field(default_factory=dict)

    def rank(self, preference: PlanPreference) -> int:
        ranks = range(preference.kernel_rank, preference.kernel_rank + max(1, preference.autotune))
        return min(ranks, key=lambda rank: self.seconds.get(rank, 0))


def _check(context: Any, operation: Any, preference: Any) -> PlanPreference:
    preference = PlanPreference() if preference is None else preference
    named = ("context", context, Context), ("operation", operation, OperationDescriptor)
    for name, x, kind in *named, ("preference", preference, PlanPreference):
        if not isinstance(x, kind):
            raise TypeError(f"{name} is a {type(x).__name__}; pass a xetile.tensor.{kind.__name__}")
    return preference  # type: ignore[no-any-return]


def estimate_workspace_size(
    context: Context,
    operation: OperationDescriptor,
    preference: PlanPreference | None = None,
    workspace: Any = "default",
) -> int:
    """The bytes with which a plan works ("min"), is fast ("default"), or can take any of its kernels ("max")."""
    rank = _check(context, operation, preference).kernel_rank
    workspace = member(WorkspacePreference, workspace, "workspace")
    if workspace is WorkspacePreference.MIN:
        return least_workspace(operation)
    ranks = range(rank, rank + (_TRIED if workspace is WorkspacePreference.MAX else 1))
    return max(executor_for(operation, context._device, rank=x).size for x in ranks)


class Plan:
    """Each execution is queued behind the caller's work, is not waited for, and returns the result that it was given.

    A zero scalar leaves its tensor unread, and an addend may then be None. `workspace` is an array of at least
    `required_workspace_size` bytes; without it the plan finds its own.
    """

    def __init__(
        self,
        context: Context,
        operation: OperationDescriptor,
        preference: PlanPreference | None = None,
        workspace_limit: int | None = None,
    ) -> None:
        preference = _check(context, operation, preference)
        limit = math.inf if workspace_limit is None else in_range(workspace_limit, "workspace_limit", 0, 2**64)
        self._context, self._operation, self._limit, machine = context, operation, limit, context._device.machine
        self._entry = context._cached((operation, limit, machine), _Entry) if preference.cache else _Entry()
        self._rank = self._entry.rank(preference)
        if self._rank not in self._entry.executors:
            self._entry.executors[self._rank] = executor_for(operation, context._device, limit, self._rank)
        self._executor, self._on_trial = self._entry.executors[self._rank], preference.autotune > 0
        self._token = object()  # It stands for the plan in a signature, which must not keep the plan alive.
        if preference.jit:
            self._executor.build()

    @property
    def context(self) -> Context:
        return self._context

    @property
    def operation(self) -> OperationDescriptor:
        return self._operation

    @property
    def kernel_rank(self) -> int:
        return self._rank

    @property
    def required_workspace_size(self) -> int:
        return self._executor.size

    def _split(self) -> tuple[object, tuple[()]]:
        return self._token, ()

    def _joined(self, parts: list[Any]) -> "Plan":
        return self

    def _execute(self, kind: str, scalars: dict[str, Any], tensors: dict[str, Any], workspace: Any = None) -> Any:
        """A plan that is on trial is timed, and a block-sparse one puts its blocks' addresses in a table."""
        is_timed = self._on_trial and self._rank not in self._entry.seconds
        run = _run_step_by_step if is_timed or kind == "block_sparse_contract" else _run_planned
        run(self, kind, scalars, tensors, workspace)
        return next(reversed(tensors.values()))

    def _run_plan(self, kind: str, scalars: dict[str, Any], tensors: dict[str, Any], workspace: Any) -> None:
        if kind != self._operation.kind:
            raise TypeError(f"this plan is for {self._operation.kind}, not {kind}; call that, or make another plan")
        numbers = [self._operation._scalar(x, name) for name, x in scalars.items()]
        tensors = {name: None if isinstance(x, NullTensorView) else x for name, x in tensors.items()}
        executor, device = self._executor, self._context._device
        if executor.machine is not device.machine:  # it was planned outside `compiling_for`, or inside
            executor = executor_for(self._operation, device, self._limit, self._rank)
        start = executor.prepare(numbers, tensors, workspace)
        if self._on_trial and self._rank not in self._entry.seconds and executor is self._executor:
            self._entry.seconds[self._rank] = device.seconds(start)
        else:
            start()

    def permute(self, alpha: complex, a: Any, b: Any) -> Any:
        return self._execute("permute", {"alpha": alpha}, {"a": a, "b": b})

    def elementwise_binary(self, alpha: complex, a: Any, gamma: complex, c: Any, d: Any) -> Any:
        return self._execute("elementwise_binary", {"alpha": alpha, "gamma": gamma}, {"a": a, "c": c, "d": d})

    def elementwise_trinary(self, alpha: complex, a: Any, beta: complex, b: Any, gamma: complex, c: Any, d: Any) -> Any:
        scalars = {"alpha": alpha, "beta": beta, "gamma": gamma}
        return self._execute("elementwise_trinary", scalars, {"a": a, "b": b, "c": c, "d": d})

    def reduce(self, alpha: complex, a: Any, beta: complex, c: Any, d: Any, workspace: Any = None) -> Any:
        return self._execute("reduce", {"alpha": alpha, "beta": beta}, {"a": a, "c": c, "d": d}, workspace)

    def contract(self, alpha: complex, a: Any, b: Any, beta: complex, c: Any, d: Any, workspace: Any = None) -> Any:
        return self._execute("contract", {"alpha": alpha, "beta": beta}, {"a": a, "b": b, "c": c, "d": d}, workspace)

    def contract_trinary(
        self, alpha: complex, a: Any, b: Any, c: Any, beta: complex, d: Any, e: Any, workspace: Any = None
    ) -> Any:
        tensors = {"a": a, "b": b, "c": c, "d": d, "e": e}
        return self._execute("contract_trinary", {"alpha": alpha, "beta": beta}, tensors, workspace)

    def block_sparse_contract(
        self, alpha: complex, a: Any, b: Any, beta: complex, c: Any, d: Any, workspace: Any = None
    ) -> Any:
        """Each tensor is a list of its blocks, or one array with the blocks along its first axis."""
        tensors = {"a": a, "b": b, "c": c, "d": d}
        return self._execute("block_sparse_contract", {"alpha": alpha, "beta": beta}, tensors, workspace)

    def __repr__(self) -> str:
        return f"<plan for {self._operation!r}, with {self.required_workspace_size:,} bytes of workspace>"


_run_planned, _run_step_by_step = planned(Plan._run_plan), unplanned(Plan._run_plan)
