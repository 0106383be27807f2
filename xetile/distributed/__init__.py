"""Products of matrices that are spread over MPI ranks. Every rank of a communicator makes each call."""

try:
    import mpi4py.MPI  # noqa: F401
except (ImportError, RuntimeError) as error:  # the second is mpi4py's, when it finds no MPI library
    raise ImportError(
        f"xetile.distributed needs mpi4py and an MPI library ({error}); run `pip install 'xetile[mpi]'`, "
        "and `pip install mpich` if this system has no MPI"
    ) from error

from xetile.distributed.matrix import Matrix, local_queue, scatter
from xetile.distributed.products import all_gather_matmul, matmul, matmul_reduce_scatter

__all__ = ["Matrix", "all_gather_matmul", "local_queue", "matmul", "matmul_reduce_scatter", "scatter"]
