"""Works round a fault of Intel's compiler 26.27, which can make a loop wrong or endless.

Its pass `PromoteSubByte` widens comparisons as it meets them. Through a phi of booleans it may reach one early, and
then widens it twice; the other users of that comparison are left with `poison`. So no such phi reaches the compiler:
each becomes a phi of 32-bit words, which the compiler narrows again after that pass.
"""

import re

_NAME = r'%(?:[\w.$-]+|"[^"]*")'
_FUNCTION = re.compile(r"^define .*?^}", re.MULTILINE | re.DOTALL)
_PHI = re.compile(rf"^ +({_NAME}) = phi i1 ", re.MULTILINE)
_INCOMING = re.compile(rf"\[ ({_NAME}|\w+),")
_DEFINITION = re.compile(rf" +({_NAME}) = (phi )?")
_CONSTANTS = {"true": "1", "false": "0", "undef": "0", "poison": "0"}


def _derived(name: str, suffix: str) -> str:
    return '%"' + name[1:].strip('"') + f' {suffix}"'


def _rewritten(function: re.Match[str]) -> str:
    """A phi keeps its name, because LLVM wants numbered values in order. Its users get a new one."""
    phis = set(_PHI.findall(function[0]))
    if not phis:
        return function[0]
    header, *lines = function[0].splitlines()
    incoming = {x for line in lines if _PHI.match(line) for x in _INCOMING.findall(line)} - phis

    def word(found: re.Match[str]) -> str:
        return f"[ {found[1] if found[1] in phis else _CONSTANTS.get(found[1]) or _derived(found[1], 'word')},"

    def widening(name: str) -> str:
        return f"  {_derived(name, 'word')} = zext i1 {name} to i32"

    result = [header]
    pending = [widening(name) for name in re.findall(_NAME, header) if name in incoming]  # These follow any phis.
    for line in lines:
        defined = _DEFINITION.match(line)
        if line.startswith(" ") and not (defined and defined[2]):
            result += pending
            pending = []
        if defined and defined[1] in phis:
            result.append(_INCOMING.sub(word, line.replace("= phi i1 ", "= phi i32 ", 1)))
            pending.append(f"  {_derived(defined[1], 'bit')} = icmp ne i32 {defined[1]}, 0")
            continue
        result.append(re.sub(_NAME, lambda x: _derived(x[0], "bit") if x[0] in phis else x[0], line))
        if defined and defined[1] in incoming:
            pending.append(widening(defined[1]))
    return "\n".join(result)


def without_boolean_phis(module: str) -> str:
    """`module` is LLVM's text, after the optimiser."""
    return _FUNCTION.sub(_rewritten, module)
