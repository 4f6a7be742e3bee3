"""The component's entry point. Its top level runs at build time, and `Run.run` at run time."""

import importlib
import sys
import traceback
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from wit_world import exports

from . import ending
from .bundle import Bundle, Loader

PROJECT = Path(__file__).parents[2]
MAIN = (PROJECT / ".build/main").read_text("utf-8")
STANDARD_LIBRARY = Path(traceback.__file__).parent

bundle = Bundle()
bundle.add(PROJECT, known_as=Path())
bundle.add(STANDARD_LIBRARY, known_as=STANDARD_LIBRARY)
sys.meta_path.insert(sys.meta_path.index(PathFinder), bundle)
sys.dont_write_bytecode = True

# The SDK is imported now to spare every run the wait, and before the project is on the path to keep its code out.
sys.path[:] = [str(STANDARD_LIBRARY), "sdk", ".build/packages"]
importlib.import_module("fthost")
sys.path.insert(0, "")


class Run(exports.Run):
    def run(self) -> None:
        ending.prepare()
        ending.finish(run_main())


def run_main() -> int:
    """Does what `python main.py` would, and returns the exit code."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = MAIN
    main.__loader__ = loader = Loader(bundle, main.__file__)
    try:
        exec(loader.get_code("__main__"), vars(main))
    except BaseException as error:
        return ending.explain(error)
    return 0
