"""Measures every speed target on the default device. Run it on a machine that is doing nothing else."""

import argparse
import sys

import layers
import networks
import overheads
import products
import ranks
import serving
import tensors
import tuning

SECTIONS = {
    section.__name__: section
    for section in (
        *(
            products.float32,
            products.narrow,
            products.squares,
            products.halves,
            products.wide,
            products.broadcast,
            products.growth,
        ),
        *(overheads.latency, overheads.brief, overheads.numpy_call, overheads.first_call, overheads.scratch),
        *(tuning.deep, tuning.autotuning),
        *(layers.fused, layers.decoding, layers.model),
        *(tensors.contractions, tensors.permutations, tensors.elementwise, tensors.block_sparse),
        *(networks.tile_gemm, networks.convolutions, networks.attention, networks.rows, networks.chains),
        *(serving.experts, serving.paged),
        ranks.ranks,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"all by default: {', '.join(SECTIONS)}")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"{unknown[0]!r} is not a section; use some of {', '.join(SECTIONS)}")
    missed = 0
    for name in names:
        for figure in SECTIONS[name]():
            print(figure, flush=True)
            missed += figure.missed
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
