"""A bundle's install.py. It starts on any Python, so that an old one is told so."""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 8):
        sys.exit("error: the agent needs Python 3.8 or newer, not " + sys.version.split()[0])
    if not sys.flags.isolated:
        os.execv(sys.executable, [sys.executable, "-I"] + sys.argv)
    sys.dont_write_bytecode = True  # Root's files would keep the bundle's owner from deleting it.
    bundle = os.path.dirname(os.path.abspath(__file__))
    sys.path.insert(0, bundle)

    from benchfarm_agent.setup.main import main

    main(bundle)
