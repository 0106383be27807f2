"""Plans for tensor operations, after cuTENSOR's, and box copies through tensor maps."""

from xetile.tensor.boxes import load_box, store_box
from xetile.tensor.context import Context, PlanPreference
from xetile.tensor.descriptors import BlockSparseTensorDescriptor, TensorDescriptor
from xetile.tensor.enums import Algorithm, Compute, Operator, WorkspacePreference
from xetile.tensor.operations import OperationDescriptor
from xetile.tensor.plan import Plan, estimate_workspace_size

__all__ = [
    "Algorithm",
    "BlockSparseTensorDescriptor",
    "Compute",
    "Context",
    "OperationDescriptor",
    "Operator",
    "Plan",
    "PlanPreference",
    "TensorDescriptor",
    "WorkspacePreference",
    "estimate_workspace_size",
    "load_box",
    "store_box",
]
