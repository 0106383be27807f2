import errno
import os
import shutil

import pytest
from processes import run

from xetile.compiler import cache

SPIRV = bytes(range(200))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XETILE_HOME", str(tmp_path))
    return tmp_path / "kernels"


def compiles(key="key"):
    calls = []
    assert cache.cached(key, lambda: calls.append(key) or SPIRV) == SPIRV
    return bool(calls)


def test_keyed_by_configuration_and_by_source(folder, monkeypatch):
    assert [compiles(), compiles(), compiles("other"), compiles()] == [True, False, True, False]
    monkeypatch.setattr(cache, "_fingerprint", lambda _: b"another release")
    assert compiles()


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:20], lambda x: x[:-4], lambda x: x + b"\0", lambda x: x[:99] + b"!" + x[100:]],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_under_another_name_is_not_trusted(folder):
    compiles("one"), compiles("two")
    first, second = folder.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    assert compiles("one") and compiles("two")


def test_eviction_deletes_only_what_the_cache_wrote(folder, monkeypatch):
    compiles("old")
    (old,) = folder.iterdir()
    theirs = {"my_kernel.py": 10, "weights.bin": 600_000_000, "notes.tmp": 10, f"{'a' * 40}.bin": 5000}
    for name, size in theirs.items():
        (folder / name).touch()
        os.truncate(folder / name, size)
    shutil.copy(old, folder / "backup.bin")
    (folder / f"{'b' * 40}.bin").symlink_to(old)
    (folder / f"{'c' * 40}.bin").mkdir()
    before = set(folder.iterdir())
    os.utime(old, (0, 0))
    monkeypatch.setenv("XETILE_CACHE_MB", "0.0003")
    assert [compiles("new"), compiles("new")] == [True, False]
    assert before - set(folder.iterdir()) == {old}
    assert {name: (folder / name).stat().st_size for name in theirs} == theirs


def test_a_full_folder_warns_and_keeps_no_draft(folder, monkeypatch):
    def full(handle, mode):
        os.close(handle)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fdopen", full)
    with pytest.warns(RuntimeWarning, match="No space left.*XETILE_HOME"):
        assert compiles()
    assert not list(folder.iterdir())


def test_a_product_with_an_unwritable_home(tmp_path):
    (tmp_path / "file").touch()
    script = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            square()
        print(*(warning.message for warning in caught))
    """
    assert "set XETILE_HOME to a writable folder" in run(script, tmp_path, XETILE_HOME=tmp_path / "file" / "home")


@pytest.mark.parametrize(
    ("direct", "compiler"), [(0, ("numba", "llvmlite")), (1, ("numba", "xetile.targets.spirv.code"))]
)
def test_a_cached_kernel_needs_no_compiler_and_a_truncated_one_is_rebuilt(folder, tmp_path, direct, compiler):
    """A direct launch needs LLVM all the same, as its linker."""

    def compiled():
        return run(f"square(); print(any(name in sys.modules for name in {compiler}))", tmp_path, XETILE_DIRECT=direct)

    assert [compiled(), compiled()] == ["True", "False"]
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-500])
    assert compiled() == "True"
