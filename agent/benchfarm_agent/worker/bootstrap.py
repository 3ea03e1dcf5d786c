"""Run by path in any interpreter: makes `benchfarm_agent` importable, and nothing that lies beside it."""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036  (this is how an older interpreter is told)
        sys.exit("a worker needs Python 3.8 or newer, not " + sys.version.split()[0])
    here = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if Path(folder) != here]
    spec = importlib.util.spec_from_file_location("benchfarm_agent", here.parent / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from benchfarm_agent.worker.main import serve

    serve(int(sys.argv[1]))
