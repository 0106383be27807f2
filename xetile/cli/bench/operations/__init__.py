"""For each public operation, the function that makes a case's `Work` from its type and its arguments."""

from collections.abc import Callable

from xetile.cli.bench.cases import Job
from xetile.cli.bench.operations import arrays, attention, kernels, layers, products, tensors
from xetile.cli.bench.work import Inputs, Work
from xetile.cli.type_names import SPELLINGS

OPERATIONS: dict[str, Callable[..., Work]] = {
    name: describe
    for module in (products, tensors, attention, layers, kernels, arrays)
    for name, describe in module.OPERATIONS.items()
}


def work_of(job: Job) -> Work:
    """It allocates nothing large, and needs no device."""
    return OPERATIONS[job.operation](Inputs(SPELLINGS[job.dtype]), **job.arguments)
