"""A MkDocs hook that makes a page of the API reference for each module in the table of docs/api.md."""

import ast
import re
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
ROW = re.compile(r"(?m)^\| `(xetile[\w.]*)` ")


def listed_modules():
    return ROW.findall((ROOT / "docs/api.md").read_text())


def parse(module):
    path = ROOT.joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())


def public_names(module):
    for statement in parse(module).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__":
            return ast.literal_eval(statement.value)
    return []


def is_unpacked(origin):
    """Whether it is made as in `sin, cos = ...`, which leaves no signature or docstring to read."""
    module, _, name = origin.rpartition(".")
    targets = (x.targets[0] for x in parse(module).body if isinstance(x, ast.Assign))
    return any(name in map(ast.unparse, x.elts) for x in targets if isinstance(x, ast.Tuple))


def page_of(module):
    """Each name is looked up where it was imported from, since `xetile.nn.attention` is also a module's name."""
    tree = parse(module)
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    origins = {x.asname or x.name: f"{node.module}.{x.name}" for node in imports for x in node.names}
    parts, others = [f"# {module}", ast.get_docstring(tree) or ""], []
    for name in public_names(module):
        origin = origins.get(name, f"{module}.{name}")
        if not origin.startswith("xetile."):
            parts.append(f"## {name}\n\nThis is `{origin}`.")
        elif is_unpacked(origin):
            others.append(f"`{name}`")
        else:
            parts.append(f"::: {origin}\n    options:\n      heading: '{name}'\n      toc_label: '{name}'")
    if others:
        parts.append(f"## Other names\n\n[The module's page](../api.md) in the manual describes {', '.join(others)}.")
    return "\n\n".join(parts)


def on_config(config):
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("xetile/**/__init__.py")}
    if unlisted := sorted(set(filter(public_names, packages)) - set(listed_modules())):
        raise PluginError(f"docs/api.md has no row for {', '.join(unlisted)}; add one for each package with __all__")
    config.nav.append({"API": [{module: f"api/{module}.md"} for module in listed_modules()]})


def on_files(files, config):
    for module in listed_modules():
        files.append(File.generated(config, f"api/{module}.md", content=page_of(module)))


def on_page_markdown(markdown, page, **_):
    """The table's links are added here, since their pages do not exist in the repository."""
    return ROW.sub(r"| [`\1`](api/\1.md) ", markdown) if page.file.src_uri == "api.md" else markdown
