"""Fails if the imports of a Rust crate go in a circle, or an `impl` block is outside its type's folder.

Usage: check_imports.py SOURCE_FOLDER...

An import is any path in a `use` or in the code that starts with `crate`, `super` or a child module.
It leads to the file of the longest module that it names. So `use super::Thing` leads to the parent's
file, even if that only re-exports `Thing`. Folders must not import each other in a circle either.
Unit tests are left out.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|r#".*?"\#|'(?:\\.|[^\\'])'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
UNIT_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)
USE = re.compile(r"\buse\s+([\w{][^;]*);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
TYPE = re.compile(r"^\s*(?:pub(?:\([\w ]+\))? )?(?:struct|enum) (\w+)", re.MULTILINE)
INHERENT_IMPL = re.compile(r"^impl(?:<[^\n]*?>)? (?:\w+::)*(\w+)(?:<[^\n]*>)?(?: \{|$)", re.MULTILINE)


def module_of(file: Path, source: Path) -> Module:
    parts = file.relative_to(source).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("lib", "main", "mod") else parts


def paths_in_use(tree: str) -> Iterator[list[str]]:
    """Expands `a::{b, c::d}` to `a::b` and `a::c::d`."""
    prefixes: list[list[str]] = [[]]
    path: list[str] = []
    for token in re.findall(r"\w+|[{},]", re.sub(r"\sas\s+\w+", "", tree) + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = []
        elif token in ",}":
            if path:
                yield prefixes[-1] + path
            path = []
            if token == "}":
                prefixes.pop()
        else:
            path.append(token)


def imported_module(path: list[str], importer: Module, modules: set[Module]) -> Module | None:
    """Returns the module of this crate that `path` leads to, if there is one."""
    if path[0] not in ("crate", "super", "self") and (*importer, path[0]) not in modules:
        return None
    module = importer
    for name in path:
        if name == "crate":
            module = ()
        elif name == "super":
            module = module[:-1]
        elif (*module, name) in modules:
            module = (*module, name)
        elif name != "self":
            break
    return module


def siblings(importer: Module, imported: Module) -> tuple[Module, Module] | None:
    """Returns the two files or folders, side by side in one folder, that an import goes between."""
    for depth, (one, other) in enumerate(zip(importer, imported, strict=False), start=1):
        if one != other:
            return importer[:depth], imported[:depth]
    return None


def circles(code: dict[Module, str]) -> Iterator[str]:
    between_files: dict[Module, set[Module]] = defaultdict(set)
    between_folders: dict[Module, set[Module]] = defaultdict(set)
    for importer, text in code.items():
        paths = [path for tree in USE.findall(text) for path in paths_in_use(tree)]
        paths += [path.split("::") for path in PATH.findall(USE.sub("", text))]
        for path in paths:
            imported = imported_module(path, importer, set(code))
            if imported is None or imported == importer:
                continue
            between_files[imported].add(importer)
            if pair := siblings(importer, imported):
                between_folders[pair[1]].add(pair[0])
    for importers in (between_files, between_folders):
        try:
            graphlib.TopologicalSorter(importers).prepare()
        except graphlib.CycleError as error:
            names = ["::".join(module) or "crate" for module in error.args[1]]
            yield "imports go in a circle: " + " -> ".join(names)


def stray_impls(code: dict[Path, str]) -> Iterator[str]:
    folders: dict[str, set[Path]] = defaultdict(set)
    for file, text in code.items():
        for name in TYPE.findall(text):
            folders[name].add(file.parent)
    for file, text in code.items():
        for name in INHERENT_IMPL.findall(text):
            if folders[name] and file.parent not in folders[name]:
                yield f"{file} has an `impl {name}`, but {name} is defined in another folder"


def problems(source: Path) -> Iterator[str]:
    code = {
        file: UNIT_TESTS.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
        for file in sorted(source.rglob("*.rs"))
        if file.name != "tests.rs"
    }
    yield from circles({module_of(file, source): text for file, text in code.items()})
    yield from stray_impls(code)


if __name__ == "__main__":
    found = [f"{source}: {problem}" for source in sys.argv[1:] for problem in problems(Path(source))]
    sys.exit("\n".join(found) or None)
