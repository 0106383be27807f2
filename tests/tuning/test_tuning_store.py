import json
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from xetile.tuning import SnakeSwizzle, TuningFileError, store
from xetile.tuning.store import Timing

SAMPLE = Path(__file__).with_name("tuning_v1.json")
SLOW, FAST, WRONG = Timing({"wg_tile_k": 16}, 2.0), Timing({"wg_tile_k": 32}, 1.0), Timing({"wg_tile_k": 64}, None)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XETILE_HOME", str(tmp_path))
    return tmp_path / "tuning.json"


def python(code, *arguments):
    command = [sys.executable, "-c", f"import os, sys\nfrom xetile.tuning import store\n{code}", *arguments]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_timings_merge_and_the_fastest_correct_one_wins(file):
    assert (store.timings("cpu", "p"), store.best("cpu", "p")) == ([], None)
    store.record("cpu", "p", [WRONG])
    assert store.best("cpu", "p") is None
    store.record("cpu", "p", [SLOW, FAST])
    assert store.best("cpu", "p") == FAST.tune
    assert store.best("gpu", "p") is store.best("cpu", "q") is None
    store.record("cpu", "p", [Timing(SLOW.tune, 0.5)])
    assert store.timings("cpu", "p") == [WRONG, (SLOW.tune, 0.5), FAST]


def test_a_caller_may_change_what_it_is_given(file):
    store.record("cpu", "p", [FAST])
    store.best("cpu", "p").clear()
    assert store.best("cpu", "p") == FAST.tune


def test_a_version_1_file_opens_whole(file):
    file.write_bytes(SAMPLE.read_bytes())
    assert store.timings("Example CPU, driver 1.0", "fp32 512x512x512") == [
        ({"wg_tile_shape": (256, 128), "sg_tile_shape": (8, 32), "wg_tile_k": 256}, 0.0011),
        ({"wg_tile_shape": (64, 64), "group_swizzle_policy": SnakeSwizzle(4)}, 0.0009),
        ({"dispatch_policy": "stream_k"}, None),
    ]
    sliced = {"dispatch_policy": "kslicing", "global_kslicing_ratio": 8, "local_kslicing_ratio": 2}
    assert store.timings("Example GPU, driver 2.0", "bf16 64x64x262144") == [(sliced, 0.00025)]


def test_unknown_fields_and_permissions_are_kept(file):
    def document(seconds):
        entry = {"note": 2, "timings": [{"tune": FAST.tune, "seconds": seconds, "note": 3}]}
        return {"version": 1, "note": 1, "devices": {"cpu": {"p": entry}}}

    file.write_text(json.dumps(document(5.0)))
    file.chmod(0o640)
    store.record("cpu", "p", [FAST])
    assert json.loads(file.read_text()) == document(1.0)
    assert file.stat().st_mode & 0o777 == 0o640


def test_the_stamp_follows_every_write_and_the_home(file, monkeypatch):
    stamps = {store.tuning_stamp()}
    for seconds in range(5):
        store.record("cpu", "p", [Timing(FAST.tune, seconds)])
        stamps |= {store.tuning_stamp(), store.tuning_stamp()}
    monkeypatch.setenv("XETILE_HOME", str(file.parent / "new" / "folder"))
    assert len(stamps | {store.tuning_stamp()}) == 7
    store.record("cpu", "p", [SLOW])
    assert store.timings("cpu", "p") == [SLOW]


def holding(row):
    return json.dumps({"version": 1, "devices": {"other": {"q": {"timings": [row]}}}}).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "damaged"),
        (b'{"version": 1, "devi', "damaged .*line 1"),
        (b"\xff\xfe", "damaged .*utf-8"),
        (b"[]", "no version number"),
        (b'{"version": 1}', "no object 'devices'"),
        (b'{"version": 1, "devices": {"cpu": []}}', "no object 'cpu'"),
        (b'{"version": 1, "devices": {"cpu": {"p": 3}}}', "no list 'timings'"),
        (holding({"seconds": 1}), "timing 1 of 'q' on 'other' has no object 'tune'"),
        (holding({"tune": {"wg_tile_k": -1}, "seconds": 1}), "wg_tile_k: -1"),
        (holding({"tune": {}, "seconds": float("nan")}), "not a duration"),
        (holding({"tune": {}}), "not a duration"),
        (b'{"version": 2}', "version 2.*upgrade"),
    ],
)
def test_an_unusable_file_is_reported_and_left_alone(file, content, cause):
    file.write_bytes(content)
    for call in lambda: store.record("cpu", "p", [FAST]), lambda: store.timings("cpu", "p"):
        with pytest.raises(TuningFileError, match=cause) as caught:
            call()
        assert str(file) in str(caught.value)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert store.best("cpu", "p") is store.best("cpu", "q") is None
    assert len(caught) == 1
    assert file.read_bytes() == content
    file.unlink()
    store.record("cpu", "p", [FAST])
    assert store.best("cpu", "p") == FAST.tune


def test_a_home_that_is_no_folder_is_reported(file, monkeypatch):
    file.touch()
    monkeypatch.setenv("XETILE_HOME", str(file))
    with pytest.raises(TuningFileError, match="cannot be written.*XETILE_HOME"):
        store.record("cpu", "p", [FAST])


@pytest.mark.parametrize("timing", [Timing({}, float("inf")), Timing({}, -1.0), Timing({"tile": 1}, 1.0)])
def test_a_bad_timing_never_reaches_the_file(file, timing):
    with pytest.raises(ValueError, match="seconds|tune"):
        store.record("cpu", "p", [FAST, timing])
    assert not file.exists()


def test_two_writers_lose_nothing(file):
    code = """
print(flush=True)
sys.stdin.read()
for k in range(int(sys.argv[1]), 31, 2):
    store.record("cpu", "p", [({"wg_tile_k": k}, 1.0)])
"""
    with python(code, "1") as odd, python(code, "2") as even:
        for writer in odd, even:
            writer.stdout.readline()
        for writer in odd, even:
            writer.stdin.close()
    assert (odd.returncode, even.returncode) == (0, 0)
    assert sorted(timing.tune["wg_tile_k"] for timing in store.timings("cpu", "p")) == list(range(1, 31))


def test_a_users_copy_beside_the_file_stays(file):
    store.record("cpu", "p", [SLOW])
    copy = file.with_name("tuning.json.tmp")
    copy.write_text("mine")
    store.record("cpu", "p", [FAST])
    assert copy.read_text() == "mine"


def test_a_writer_killed_in_mid_write_leaves_the_old_file(file):
    store.record("cpu", "p", [SLOW])
    code = """
import resource, signal
signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
store.record("cpu", "p", [({"wg_tile_k": 8}, 1.0)])
"""
    with python(code) as writer:
        assert writer.wait() == -signal.SIGKILL
    assert file.with_name(".tuning.json.xetile-draft").stat().st_size == 100
    assert store.timings("cpu", "p") == [SLOW]
    store.record("cpu", "p", [FAST])
    assert store.timings("cpu", "p") == [SLOW, FAST]
