"""Imports modules from files that are held in memory."""

import errno
import linecache
import os.path
import sys
import zlib
from collections.abc import Sequence
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, spec_from_loader
from pathlib import Path
from types import CodeType, ModuleType

# Bytecode and native code are for the Python that installed them, not for this one.
FOREIGN = {".pyc", ".so", ".pyd", ".dylib", ".a"}


class Bundle(MetaPathFinder):
    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._folders: set[str] = set()

    def add(self, folder: Path, known_as: Path) -> None:
        for file in folder.rglob("*"):
            if file.suffix not in FOREIGN and file.is_file():
                path = known_as / file.relative_to(folder)
                self._files[str(path)] = zlib.compress(file.read_bytes())
                self._folders.update(map(str, path.parents))

    def read(self, path: str) -> bytes:
        if (packed := self._files.get(os.path.normpath(path))) is None:
            raise FileNotFoundError(errno.ENOENT, "Not built into the experiment", path)
        return zlib.decompress(packed)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        folders = sys.path if path is None else path
        stems = [os.path.normpath(os.path.join(folder, name.rpartition(".")[2])) for folder in folders]
        for stem in stems:
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if file in self._files:
                    return spec_from_loader(name, Loader(self, file))
        if portions := [stem for stem in stems if stem in self._folders]:
            namespace = ModuleSpec(name, None, is_package=True)
            namespace.submodule_search_locations = portions
            return namespace
        return None


class Loader(SourceLoader):
    def __init__(self, bundle: Bundle, path: str) -> None:
        self._bundle, self._path = bundle, path

    def get_filename(self, fullname: str | None = None) -> str:
        return self._path

    def get_data(self, path: str) -> bytes:
        return self._bundle.read(path)

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self._path)
        # Tracebacks must quote what was built, though the file on disk may be absent or newer.
        lines = [f"{line}\n" for line in decode_source(source).split("\n")]
        linecache.cache[self._path] = (len(source), None, lines, self._path)
        return compile(source, self._path, "exec", dont_inherit=True)
