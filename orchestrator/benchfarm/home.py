"""What lies where in FARM_HOME."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from benchfarm_agent.service.artifact_cache import ArtifactCache


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def of_user(cls) -> "Home":
        return cls(Path(os.environ.get("FARM_HOME") or platformdirs.user_data_dir("benchfarm")).expanduser().absolute())

    def folder(self, name: str) -> Path:
        """A folder that only its owner can enter: they hold keys, models and logs."""
        path = self.root / name
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path

    @property
    def database(self) -> Path:
        return self.folder("store") / "farm.sqlite"

    @property
    def artifacts(self) -> ArtifactCache:
        return ArtifactCache(self.folder("artifacts"))
