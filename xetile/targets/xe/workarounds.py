"""Rewrites of LLVM's optimised text that keep it clear of faults of Intel's compiler."""

import re

_NAME = r'%(?:[\w.$-]+|"[^"]*")'
_FUNCTION = re.compile(r"^define .*?^}", re.MULTILINE | re.DOTALL)
_PHI = re.compile(rf"^ +({_NAME}) = phi i1 ", re.MULTILINE)
_INCOMING = re.compile(rf"\[ ({_NAME}|\w+),")
_DEFINITION = re.compile(rf" +({_NAME}) = (phi )?")
_WIDENING = re.compile(rf"^ +({_NAME}) = ([sz]ext (?:nneg )?i(\d+) {_NAME} to i64)$", re.MULTILINE)
_SUM = re.compile(rf"= (?:add|sub) [a-z ]*i64 ({_NAME}), ({_NAME}|-?\d+)$", re.MULTILINE)
_SIGN_CHANGE = re.compile(
    rf"^ +({_NAME}) = (sub (i8|i16|i32) 0, .*|.*call (?:.* )?(i8|i16|i32) @llvm\.abs\..*)$", re.MULTILINE
)
_BROADCAST = re.compile(rf"^ +({_NAME}) = .*call .*@_Z19sub_group_broadcast", re.MULTILINE)
_BITS_OF_FLOAT = re.compile(rf"^ +({_NAME}) = (bitcast (?:float|double) ({_NAME}) to (i32|i64))$", re.MULTILINE)
# Our grids have one axis, so this gives zero for the third, but no compiler can know that.
GROUP_ID, UNUSED_AXIS = "_Z12get_group_idj", 2
_CONSTANTS = {"true": "1", "false": "0", "undef": "0", "poison": "0"}


def _derived(name: str, suffix: str) -> str:
    return '%"' + name[1:].strip('"') + f' {suffix}"'


def _without_boolean_phis(function: str) -> str:
    """Each becomes a phi of 32-bit words, which the compiler narrows again later.

    Its pass `PromoteSubByte` widens comparisons as it meets them. Through a phi of booleans it may reach one early, and
    then widens it twice. The comparison's other users are left with `poison`, which makes a loop wrong or endless.

    A phi keeps its name, because LLVM wants numbered values in order. Its users get a new one.
    """
    phis = set(_PHI.findall(function))
    if not phis:
        return function
    header, *lines = function.splitlines()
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


def _hidden(name: str, instruction: str, kind: str) -> str:
    """The lines that give `name` the instruction's value, by way of an exclusive or with zero."""
    plain, wide, zero = (_derived(name, suffix) for suffix in ("plain", "group", "zero"))
    return (
        f"  {plain} = {instruction}\n"
        f"  {wide} = call spir_func i64 @{GROUP_ID}(i32 {UNUSED_AXIS})\n"
        f"  {zero} = {'bitcast' if kind == 'i64' else 'trunc'} i64 {wide} to {kind}\n"
        f"  {name} = xor {kind} {plain}, {zero}"
    )


def _without_widened_sums(function: str) -> str:
    """For the GPUs before Max, `MemOpt::optimizeGEP64` adds two terms of an index before it widens them.

    Their sum may then wrap. It can come by such a sum through its own simplifications, so every narrow term is hidden.
    """
    widened = {name for name, _, _ in _WIDENING.findall(function)}
    terms = {x for x, y in _SUM.findall(function) if y in widened or not y.startswith("%")}
    return _WIDENING.sub(lambda x: _hidden(x[1], x[2], "i64") if int(x[3]) < 32 or x[1] in terms else x[0], function)


def _without_sign_changes(function: str) -> str:
    """The compiler folds `abs` and a minus into the instruction that uses them, which works at a greater width.

    The least integer of a type then becomes positive, where it should wrap to itself.
    """
    return _SIGN_CHANGE.sub(lambda x: _hidden(x[1], x[2], x[3] or x[4]), function)


def _without_broadcast_bits(function: str) -> str:
    """`Xe.permute` hides each broadcast of an integer. That of a float must be hidden only if it is read as one."""
    broadcasts = set(_BROADCAST.findall(function))
    return _BITS_OF_FLOAT.sub(lambda x: _hidden(x[1], x[2], x[4]) if x[3] in broadcasts else x[0], function)


def worked_round(module: str, is_before_max: bool = True) -> str:
    def rewritten(found: re.Match[str]) -> str:
        function = _without_broadcast_bits(_without_sign_changes(_without_boolean_phis(found[0])))
        return _without_widened_sums(function) if is_before_max else function

    declaration = f"\ndeclare spir_func i64 @{GROUP_ID}(i32)\n" * (f"@{GROUP_ID}(" not in module)
    return _FUNCTION.sub(rewritten, module) + declaration
