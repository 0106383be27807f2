"""`xetile bench` on tiny shapes, and the command's handling of errors."""

import json
import subprocess
import sys

import numpy as np
import pytest

import xetile as xt
from xetile.cli import bench
from xetile.cli.bench import Case, contenders, runner
from xetile.cli.bench.operations import products
from xetile.cli.bench.work import Inputs
from xetile.cli.main import main

TINY = ["bench", "--shapes", "24x40x56", "--repeats", "1"]


@pytest.fixture
def fixed_peaks(monkeypatch):
    monkeypatch.setattr("xetile.cli.bench.limits.clocks", lambda *_: {"fma": lambda: 1e-6})


def measure_one(dtype="f32", peers=("numpy",), **layout):
    return bench.measure([Case("tiny", 24, 40, 56, **layout)], [dtype], peers, repeats=1, pause=0)[0]


def test_table_json_and_plot(tmp_path, capsys):
    files = "--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.png")
    assert main([*TINY, "--peers", "dpnp", "numpy", *files]) == 0
    out, err = capsys.readouterr()
    assert all(word in out for word in ("24x40x56", "GFLOP/s", "dpnp", "numpy", "target cpu"))
    assert not err  # it is no terminal
    (row,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert row["gflops"] == pytest.approx(2 * 24 * 40 * 56 / row["seconds"] / 1e9)
    assert {name: peer["fault"] for name, peer in row["peers"].items()} == {"dpnp": None, "numpy": None}
    assert row["ratio"] == min(peer["seconds"] for peer in row["peers"].values()) / row["seconds"]
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("fixed_peaks")
def test_batches_keep_their_memory_order_on_the_device():
    assert contenders.to_device(np.zeros((2, 3, 5), np.float32).mT).mT.flags.c_contiguous
    assert measure_one(batch=3, trans_a=True, order="F").peers["numpy"].fault is None


@pytest.mark.usefixtures("fixed_peaks")
@pytest.mark.parametrize(("dtype", "operations"), [("fp64", 2), ("complex128", 8), ("uint64", 2), ("bool", 2)])
def test_it_takes_the_types_of_the_other_commands(dtype, operations):
    result = measure_one(dtype)
    assert result.gflops() * 1e9 * result.seconds == pytest.approx(operations * 24 * 40 * 56)
    assert result.peers["numpy"].fault is None


@pytest.mark.usefixtures("fixed_peaks")
def test_a_wrong_result_fails_the_command(monkeypatch, capsys, tmp_path):
    gemm = xt.gemm
    monkeypatch.setattr(xt, "gemm", lambda a, b: gemm(a, b) * 1.001)
    assert main([*TINY, "--json", str(tmp_path / "r.json")]) == 2
    out, err = capsys.readouterr()
    assert "wrong f32 result for 24x40x56" in err
    assert not out
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("fixed_peaks")
def test_an_inexact_peer_is_reported(monkeypatch):
    monkeypatch.setattr(products, "matmul", lambda xp, a, b: -a @ b)
    assert "! numpy is inexact" in bench.table([measure_one()], bench.describe_machine())


@pytest.mark.usefixtures("fixed_peaks")
def test_slow_peers_are_timed_once_or_skipped(monkeypatch):
    monkeypatch.setattr(runner, "SLOW", 0)
    monkeypatch.setattr(runner, "ONCE", 0)
    assert measure_one().peers["numpy"].once
    monkeypatch.setattr(runner, "SKIP", 0)
    result = measure_one()
    assert "probe" in result.skipped["numpy"]
    assert result.ratio() is None


@pytest.mark.slow
@pytest.mark.usefixtures("fixed_peaks")
def test_torch_peers():
    pytest.importorskip("torch", reason="needs the 'peers' extra")
    assert measure_one("bf16", ["torch"], trans_b=True).peers["torch"].fault is None
    peers = measure_one("int8", ["torch"]).peers
    assert peers["torch"].fault is None
    assert peers["torch qlinear"].engine == "oneDNN"
    assert measure_one("f64", ["torch"]).peers["torch"].engine == ""
    assert not measure_one("int8", ["torch"], batch=2).peers


@pytest.mark.slow
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_qlinear_is_exact_in_every_layout_when_nothing_can_saturate(trans_a, trans_b):
    torch = pytest.importorskip("torch", reason="needs the 'peers' extra")
    a, b = (x // 8 for x in bench.operands(Case("x", 24, 40, 56, 1, trans_a, trans_b), np.dtype(np.int8)))
    way = products.gemm(Inputs("int8"), m=24, n=40, k=56).peers["torch qlinear"]
    got = way.call(torch, *way.prepare(torch, torch.from_numpy(a), torch.from_numpy(b)))
    assert np.array_equal(got, a.astype(int) @ b.astype(int))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shapes", "nothing-like-it"], "shapes: no workload"),
        (["--shapes", "0x4x4"], "at least 1"),
        (["--shapes", "9999999x9999999x9999999"], "choose a smaller one"),
        (["--repeats", "0"], "repeats: 0"),
        (["--budget", "nan"], "--budget is nan"),
        (["--pause", "-1"], "--pause is -1"),
        (["--groups", "nothing"], "--groups: 'nothing' is unknown"),
        (["--operations", "nothing"], "--operations: 'nothing' is unknown"),
        (["--groups", "host"], "no case of the suite"),
        (["--json", "missing/r.json"], "--json: cannot write"),
        (["--json", "."], "--json: cannot write"),
        (["--plot", "missing/r.png"], "--plot: cannot write"),
        (["--plot", "r.txt"], ".png, .svg or .pdf"),
    ],
)
def test_bad_input_is_one_line_before_the_run(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*TINY, *arguments]) == 2
    out, err = capsys.readouterr()
    assert words in err
    assert len(err.splitlines()) == 1
    assert not out


@pytest.mark.parametrize(
    ("module", "arguments"), [("matplotlib", ["--plot", "r.png"]), ("torch", ["--peers", "torch"])]
)
def test_a_missing_extra_is_named(module, arguments, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main([*TINY, *arguments]) == 2
    err = capsys.readouterr().err
    assert module in err
    assert "pip install" in err


def test_ctrl_c_is_quiet(monkeypatch, capsys):
    def interrupt(args):
        raise KeyboardInterrupt

    monkeypatch.setattr(bench, "run", interrupt)
    assert main(TINY) == 130
    assert capsys.readouterr() == ("", "")


def test_listing_loads_no_device_library():
    code = (
        "import sys; from xetile.cli.main import main; main(['bench', '--list']);"
        "sys.exit(' '.join({'dpnp', 'numba', 'torch', 'matplotlib'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 12
