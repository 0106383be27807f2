"""Parse the command line and hand over to a subcommand's module, which has `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import xetile

COMMANDS = {
    "info": "show the devices, the target chosen for each, and the versions",
    "bench": "time operations on real workloads against other libraries",
    "check": "check the kernels' results on this device",
    "compile": "compile a kernel for a GPU, with no GPU present",
    "report": "check and time this device, and write a file for a bug report",
    "tune": "find the fastest configuration for a problem, or calibrate the cost model",
}


def _dispatch(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="xetile", description="XeTLA's GEMM stack in Python.")
    parser.add_argument("--version", action="version", version=f"xetile {xetile.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:  # the others stay unimported: they may load dpnp or numba
            import_module(f"xetile.cli.{name}").add_arguments(command)
        if name in ("bench", "check", "report", "tune"):
            command.add_argument(
                "--device", help="sycl, cuda or cuda:NUMBER (default: XETILE_DEVICE, or else SYCL's default)"
            )
    args = parser.parse_args(argv)
    if getattr(args, "device", None):
        os.environ["XETILE_DEVICE"] = args.device
    return int(import_module(f"xetile.cli.{argv[0]}").run(args))


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `xetile info | head -1`; Python flushes once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError) as error:
        print(f"xetile: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 2
    return status
