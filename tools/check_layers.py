"""Checks that the code stacks in layers: no import cycle, and no include against the order."""

from __future__ import annotations

import ast
import graphlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The folders of csrc. Each may include only itself and those before it.
LAYERS = [
    *("base", "simulator", "hlo", "pjrt", "padding", "lowering", "target", "trace", "dynamic"),
    *("observe", "compile", "execute", "preflight", "aten", "distributed", "python"),
]
FIRST_WITH_TORCH = "aten"
TORCH_HEADERS = ("ATen", "c10", "torch", "pybind11", "Python.h")
# A real run does not know of preflight, which enters from outside.
MAY_INCLUDE_PREFLIGHT = ("preflight", "python")


def include_problem(layer: str, header: str, is_quoted: bool) -> str | None:
    folder = header.partition("/")[0]
    if folder in TORCH_HEADERS:
        is_early = LAYERS.index(layer) < LAYERS.index(FIRST_WITH_TORCH)
        return f"no header of torch's or pybind11's below {FIRST_WITH_TORCH}" if is_early else None
    if folder not in LAYERS or ".." in header:
        return "it does not begin with a listed folder of csrc" if is_quoted else None
    if folder == "preflight" and layer not in MAY_INCLUDE_PREFLIGHT:
        return f"only {' and '.join(MAY_INCLUDE_PREFLIGHT)} may know of preflight"
    if folder == "simulator" != layer:
        return "the simulator is a plugin, which only PJRT reaches"
    return f"{folder} comes after {layer}" if LAYERS.index(folder) > LAYERS.index(layer) else None


def cpp_problems(csrc: Path) -> Iterator[str]:
    for folder in sorted(csrc.iterdir()):
        files = sorted(path for path in folder.rglob("*") if path.suffix in (".cpp", ".h"))
        if folder.name not in LAYERS:
            if files or folder.suffix in (".cpp", ".h"):
                yield f"csrc/{folder.name} is not one of the layers: {', '.join(LAYERS)}"
            continue
        for file in files:
            for mark, header in re.findall(
                r'(?m)^\s*#\s*include\s*([<"])(.+?)[>"]', file.read_text()
            ):
                if problem := include_problem(folder.name, header, mark == '"'):
                    yield f"{file.relative_to(csrc.parent)} includes {header}: {problem}"


def imports(node: ast.AST, package: str, in_functions: bool) -> Iterator[str]:
    """The dotted names that the code imports, of modules or of what is in them."""
    match node:
        case ast.Import(names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module, names, level):
            source = importlib.util.resolve_name("." * level + (module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in names)
        case ast.Call(ast.Attribute(_, "import_module"), [ast.Constant(str(name)), *_]):
            yield importlib.util.resolve_name(name, package)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda() if not in_functions:
            return
    for child in ast.iter_child_nodes(node):
        yield from imports(child, package, in_functions)


def prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def python_problems(src: Path) -> Iterator[str]:
    files = {}
    for file in sorted([*src.rglob("*.py"), *src.rglob("*.pyi")]):
        dotted = ".".join(file.relative_to(src).with_suffix("").parts)
        files[dotted.removesuffix(".__init__")] = file
    uses: dict[str, set[str]] = {module: set() for module in files}
    for module, file in files.items():
        tree, package = ast.parse(file.read_text()), ".".join(file.parent.relative_to(src).parts)
        for name in imports(tree, package, in_functions=True):
            # An import also runs the packages on its way, but for those that the importer is in.
            reached = [prefix for prefix in prefixes(name) if prefix in files]
            uses[module] |= (set(reached) - set(prefixes(package)) | set(reached[-1:])) - {module}
        at_once = {name.partition(".")[0] for name in imports(tree, package, in_functions=False)}
        if package.startswith("_systole") and at_once & {"torch", "torch_tpu"}:
            yield f"{module} has to load without torch. Import that inside a function"
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield "A cycle: " + " imports ".join(reversed(error.args[1]))


def problems(project: Path) -> list[str]:
    return [*python_problems(project / "src"), *cpp_problems(project / "csrc")]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(__file__).resolve().parents[1])) or None)
