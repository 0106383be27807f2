import pytest


@pytest.fixture(params=["pvc", "dg2", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("bmg", "mtl", "cri"))])
def part(request, ocloc):
    return request.param
