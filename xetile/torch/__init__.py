"""xetile for PyTorch's models. Importing it registers our operators, and our attention with transformers."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "xetile.torch needs PyTorch, which is not installed; run `pip install torch`", name="torch"
    )

import wrapt

from xetile.torch import attending
from xetile.torch.checkpoints import load
from xetile.torch.nn_operators import attention
from xetile.torch.operators import gemm
from xetile.torch.optimizing import optimize, summary

wrapt.register_post_import_hook(attending.register_function, "transformers.modeling_utils")
wrapt.register_post_import_hook(attending.register_mask, "transformers.masking_utils")

__all__ = ["attention", "gemm", "load", "optimize", "summary"]
