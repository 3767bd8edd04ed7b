"""Loading a name from one of the user's Python files, and naming that code by its content."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from dtape_cli.digests import digest_of, file_digest
from dtape_cli.errors import UserError, describe

_imported: set[str] = set()  # modules that users' files have brought in


def is_file_spec(spec: str) -> bool:
    return spec.rpartition(":")[0].endswith(".py")


def split_spec(spec: str) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")  # the last colon: a Windows path has one too
    return Path(file).expanduser().resolve(), name


def short_spec(spec: str) -> str:
    """For tables: the file's name without its folder."""
    file, _, name = spec.rpartition(":")
    return f"{Path(file).name}:{name}" if is_file_spec(spec) else spec


def _is_users(path: Path) -> bool:
    if not path.is_file():  # as most places that an import might name are not
        return False
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders = [Path(__file__).parent, *map(Path, libraries)]
    return not any(path.is_relative_to(folder.resolve()) for folder in folders)


def _imports(path: Path) -> Iterator[tuple[int, str]]:
    """The leading dots and the name of all that a file may import, inside its functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


class UserCode:
    """FILE.py:NAME. Use what it names inside `running()`, so that all that it imports is found and counted."""

    def __init__(self, spec: str) -> None:
        self.path, self.name = split_spec(spec)
        if not self.path.is_file():
            raise UserError(f"{self.path} does not exist. Check the path.")
        folder = self.path.parent.parent
        while (folder / "__init__.py").exists() and folder != folder.parent:
            folder = folder.parent
        self._above_package = folder
        is_in_package = self.path.with_name("__init__.py").exists()
        self._roots = [self.path.parent, folder if is_in_package else self.path.parent, Path.cwd()]
        self._files = {self.path}

    @contextmanager
    def running(self) -> Iterator[None]:
        before, wrote_no_bytecode = set(sys.modules), sys.dont_write_bytecode
        own = str(self.path.parent)
        sys.path.insert(0, own)  # as Python does for a script
        sys.path += [str(root) for root in self._roots if str(root) not in sys.path[1:]]
        sys.dont_write_bytecode = True  # no __pycache__ among the user's files
        try:
            yield
        finally:
            sys.dont_write_bytecode = wrote_no_bytecode
            sys.path.remove(own)
            for name in sys.modules.keys() - before:
                file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if isinstance(file, str) and "site-packages" not in file and _is_users(Path(file).resolve()):
                    _imported.add(name)
                    self._files.add(Path(file).resolve())

    def _import(self) -> ModuleType:
        name = f"dtape_user_{digest_of(str(self.path))[:16]}"
        if any(level for level, _ in _imports(self.path)):
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [str(self._above_package)]
            sys.modules[name] = importlib.util.module_from_spec(package)
            inside = self.path.with_suffix("").relative_to(self._above_package)
            return importlib.import_module(".".join([name, *inside.parts]))
        spec = importlib.util.spec_from_file_location(name, self.path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    def load(self) -> Any:
        while _imported:  # they may have been edited since, or be another folder's files of the same names
            sys.modules.pop(_imported.pop(), None)
        importlib.invalidate_caches()
        try:
            with self.running():
                module = self._import()
        except (Exception, SystemExit) as error:  # a script may parse its own arguments, and exit
            raise UserError(f"Importing {self.path} failed ({describe(error)}). Mend it.") from error
        if not hasattr(module, self.name):
            raise UserError(f"{self.path} defines no '{self.name}'. Check the name after the colon.")
        return getattr(module, self.name)

    def _named_by(self, path: Path) -> Iterator[Path]:
        for level, name in _imports(path):
            for folder in path.parents[level - 1 : level] if level else self._roots:
                for part in name.split("."):
                    yield folder / f"{part}.py"
                    folder = folder / part
                    yield folder / "__init__.py"

    def digest(self) -> str:
        """Of the file, and of the user's other files that it has imported or may import later."""
        found, unread = set(self._files), list(self._files)
        while unread:
            path = unread.pop()
            try:
                new = set(filter(_is_users, self._named_by(path))) - found
            except (SyntaxError, ValueError):  # a compiled module, or a file that never ran
                continue
            found |= new
            unread += new
        others = sorted(map(file_digest, found - {self.path}))
        return digest_of([file_digest(self.path), others]) if others else file_digest(self.path)
