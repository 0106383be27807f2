"""Which of a kernel's arrays an address comes from, while its module is being built."""

from collections.abc import Iterable, Mapping

from llvmlite import ir


def origins(function: ir.Function, addresses: Iterable[ir.Value], arrays: Mapping[str, ir.Value]) -> set[str]:
    """The names of the `arrays` that these addresses may lie in. It follows steps, casts, branches and variables."""
    stored: dict[int, list[ir.Value]] = {}
    for block in function.blocks:
        for store in (x for x in block.instructions if isinstance(x, ir.StoreInstr)):
            value, variable = store.operands
            stored.setdefault(id(variable), []).append(value)
    reached: set[int] = set()
    waiting = list(addresses)
    while waiting:
        x = waiting.pop()
        if id(x) in reached:
            continue
        reached.add(id(x))
        if isinstance(x, ir.PhiInstr):
            waiting += [value for value, _ in x.incomings]
        elif isinstance(x, ir.LoadInstr):
            waiting += stored.get(id(x.operands[0]), [])
        elif isinstance(x, ir.GEPInstr):
            waiting.append(x.pointer)
        elif not isinstance(x, ir.CallInstr):
            waiting += getattr(x, "operands", ())
    return {name for name, array in arrays.items() if id(array) in reached}
