"""Bitcode that Intel's `llvm-spirv` can read, whichever LLVM writes it.

That translator is built on the LLVM of early 2024, and llvmlite's may be later. So a module loses what LLVM has gained
since. All of that is hints to an optimiser, except for constant addresses, which become instructions.
"""

import re

from llvmlite import binding

_LIFETIME = re.compile(r"^.*@llvm\.lifetime\..*\n", re.MULTILINE)
_FLAGS = re.compile(r"\b(getelementptr(?: inbounds)?|icmp|trunc|uitofp)(?: (?:nusw|nuw|nsw|samesign|nneg))+\b")
_VALUE_ATTRIBUTES = re.compile(r" (?:(?:captures|range|nofpclass)\([^()]*\)|(?:nonnull|noundef)\b)")
_ATTRIBUTE_GROUP = re.compile(r"^(attributes #\d+ = )\{(.*)\}$", re.MULTILINE)
_KEPT_ATTRIBUTES = re.compile(r"\b(?:convergent|noinline|memory\(none\))")
_FUNCTION = re.compile(r"^(define .*\n(?:\S+:.*\n)?)((?:.*\n)*?\}$)", re.MULTILINE)
_INNERMOST_CONSTANT = re.compile(
    r"\b(getelementptr(?: inbounds)?|addrspacecast|bitcast|inttoptr|ptrtoint|trunc|add|sub|mul|xor)(?: nuw| nsw)*"
    r" \(((?:addrspace\(\d\)|[^()\n])*)\)"
)


def _with_constants_as_instructions(function: re.Match[str]) -> str:
    """The translator takes a later LLVM's constant `getelementptr` for an undefined value, and says nothing."""
    head, body = function.groups()
    names: dict[str, str] = {}

    def name_of(constant: re.Match[str]) -> str:
        operation, operands = constant.groups()
        if operation in ("add", "sub", "mul", "xor"):  # an instruction gives the type of both only once
            operands = re.sub(r", i\d+ ", ", ", operands)
        return names.setdefault(f"{operation} {operands}", f"%constant.{len(names)}")

    while _INNERMOST_CONSTANT.search(body):
        body = _INNERMOST_CONSTANT.sub(name_of, body)
    return head + "".join(f"  {name} = {instruction}\n" for instruction, name in names.items()) + body


def _with_kept_attributes(group: re.Match[str]) -> str:
    return f"{group[1]}{{ nounwind {' '.join(_KEPT_ATTRIBUTES.findall(group[2]))} }}"


def downgraded(text: str) -> str:
    """A module that a later LLVM has printed, in the terms that the translator knows."""
    text = _LIFETIME.sub("", text)
    text = _FLAGS.sub(r"\1", text)
    text = _VALUE_ATTRIBUTES.sub("", text)
    text = _ATTRIBUTE_GROUP.sub(_with_kept_attributes, text)
    return _FUNCTION.sub(_with_constants_as_instructions, text)


def assembled(text: str) -> bytes:
    """The parser would give each intrinsic its own LLVM's attributes again, so it sees them under other names."""
    text = text.replace("@llvm.", "@hidden.llvm.")
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        for function in module.functions:
            function.name = function.name.removeprefix("hidden.")
        return bytes(module.as_bitcode())
