"""What the user's SSH settings say about a host."""

import shutil
import subprocess


def real_host(alias: str) -> str:
    """The name or address behind an alias of ~/.ssh/config. Any other name comes back as it is."""
    if not shutil.which("ssh"):
        return alias
    settings = subprocess.run(["ssh", "-G", "--", alias], capture_output=True, text=True, timeout=30).stdout
    return next((line.split()[1] for line in settings.splitlines() if line.startswith("hostname ")), alias)
