"""Fails if the modules of a crate import each other in a cycle.

In each folder, the nodes are its own module and each child with all that is below it. An import
counts towards the file that defines the item, whichever module re-exports it. Tests do not count.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]
USE = re.compile(r"^\s*(pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)


def leaves(tree: str) -> Iterator[Module]:
    """The paths in `a::{b, c::{d, e}}`."""
    prefixes: list[Module] = [()]
    path: Module = ()
    for token in [*re.findall(r"\w+|[{},*]", re.sub(r" as \w+", "", tree)), ","]:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token not in "},":
            path += (token,)
            continue
        elif path:
            yield prefixes[-1] + tuple(part for part in path if part not in ("self", "*"))
        if token == "}":
            prefixes.pop()
        path = ()


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts
            code = re.sub(r"//.*|(?<=pub)\(in [^)]*\)", "", file.read_text())
            self.code[module] = re.split(r"#\[test\]|#\[cfg\(test\)\]\nmod \w+ \{", code)[0]

    def resolve(self, module: Module, path: Module) -> Module | None:
        """The module that defines `path`, as written in `module`. `None` for another crate's."""
        if path[0] not in ("crate", "super") and (*module, path[0]) not in self.code:
            return None
        for part in path:
            if part in ("crate", "super"):
                module = () if part == "crate" else module[:-1]
            elif (*module, part) in self.code:
                module += (part,)
            else:
                uses = (leaf for _, tree in USE.findall(self.code[module]) for leaf in leaves(tree))
                origin = next((leaf for leaf in uses if leaf[-1] == part), None)
                return self.resolve(module, origin) if origin else module
        return module

    def imports(self, module: Module) -> Iterator[Module]:
        code = USE.sub("", self.code[module])
        paths = [tuple(path.split("::")) for path in re.findall(r"\b\w+(?:::\w+)+", code)]
        for is_public, tree in USE.findall(self.code[module]):
            paths += [
                leaf
                for leaf in leaves(tree)
                if not is_public or re.search(rf"\b{leaf[-1]}\b(?!;)", code)
            ]
        return (found for path in paths if (found := self.resolve(module, path)) is not None)

    def cycles(self) -> Iterator[str]:
        graphs: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for module in (module for module in self.code if "tests" not in module):
            for other in set(self.imports(module)) - {module}:
                depth = next(n for n in range(len(module) + 1) if module[: n + 1] != other[: n + 1])
                user, used = ("::".join(each[: depth + 1]) or "crate" for each in (module, other))
                graphs[module[:depth]][user].add(used)
        for graph in graphs.values():
            try:
                graphlib.TopologicalSorter(graph).prepare()
            except graphlib.CycleError as error:
                yield " -> ".join(reversed(error.args[1]))


if __name__ == "__main__":
    found = [
        f"{source}: {cycle}" for source in sys.argv[1:] for cycle in Crate(Path(source)).cycles()
    ]
    sys.exit("\n".join(found) or 0)
