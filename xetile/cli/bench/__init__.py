"""`xetile bench`, and its parts for scripts: choose cases, race contenders, report."""

from xetile.cli.bench.cases import Case, Job, operands, select, suite
from xetile.cli.bench.command import add_arguments, run
from xetile.cli.bench.plot import plot
from xetile.cli.bench.report import as_json, describe_machine, summarise, table
from xetile.cli.bench.results import Result, Timing
from xetile.cli.bench.runner import measure, suited
from xetile.cli.bench.timing import race
from xetile.linalg.autotune.reference import Reference

__all__ = [
    "Case",
    "Job",
    "Reference",
    "Result",
    "Timing",
    "add_arguments",
    "as_json",
    "describe_machine",
    "measure",
    "operands",
    "plot",
    "race",
    "run",
    "select",
    "suite",
    "suited",
    "summarise",
    "table",
]
