import pytest

from xetile.targets.interpreter.kernel import Kernel


@pytest.fixture
def interpret(ocloc, monkeypatch):
    """`interpret("pvc")` runs the rest of the test as that GPU's machine code. The test fails if none runs.

    It gives a list that gets the count of instructions of each launch.
    """
    launches, run = [], Kernel.run

    def counted(self, *arguments):
        launches.append(0)
        launches[-1] = run(self, *arguments)

    def start(part):
        monkeypatch.setenv("XETILE_EMULATE", f"{part}:binary")
        return launches

    monkeypatch.setattr(Kernel, "run", counted)
    yield start
    assert launches, "no launch was interpreted"
