"""Plans for tensor operations, after cuTENSOR's, and box copies through tensor maps."""

from xetile.linalg.pointwise.operators import Operator
from xetile.tensor.boxes import load_box, store_box
from xetile.tensor.enums import Algorithm, Compute, WorkspacePreference
from xetile.tensor.plans.context import Context, PlanPreference
from xetile.tensor.plans.descriptors import BlockSparseTensorDescriptor, TensorDescriptor
from xetile.tensor.plans.operations import OperationDescriptor
from xetile.tensor.plans.plan import Plan, estimate_workspace_size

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
