"""Who is let in."""

from pathlib import Path

from benchfarm.api.fleet import require_own_farm
from benchfarm.api.session import Session
from benchfarm.fleet.enrolments import Enrolments, Kind
from benchfarm.home import Home, current_user
from benchfarm.spec.errors import BadInput, suggest


def list_users(home: Home) -> list[str]:
    require_own_farm("list its users")
    return Enrolments(home.folder("keys")).names("user")


def enroll_user(home: Home, name: str, path: Path) -> None:
    from benchfarm.fleet.user_file import UserFile

    require_own_farm("enrol a user")
    if not name.strip() or not name.isprintable() or len(name) > 200:
        raise BadInput("this is not a name", "Use up to 200 printable characters.")
    if name == current_user() or Enrolments(home.folder("keys")).find("agent", name):
        raise BadInput(f'"{name}" is the name of the owner or of a device', f"Choose another, such as {name}-laptop.")
    if path.exists():
        raise BadInput(f"{path} exists", "Name a new file, or remove that one.", source="--out")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        UserFile(Enrolments(home.folder("keys")).credentials("user", name), path).write()
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}", source="--out") from None


def revoke(session: Session, name: str) -> list[Kind]:
    """A user also loses their runs and reservations."""
    require_own_farm("revoke credentials")
    enrolments = Enrolments(session.home.folder("keys"))
    kinds: list[Kind] = ["user", "agent"]
    revoked = [kind for kind in kinds if enrolments.revoke(kind, name)]
    if not revoked:
        known = [each for kind in kinds for each in enrolments.names(kind)]
        raise BadInput(f'no user or device "{name}" is enrolled', suggest(name, known, "enrolled names"))
    if "user" in revoked:
        store, client = session.own_archive.store, session.open(None)
        for run, user in store.runs(only_unfinished=True):
            if user == name:
                client.cancel(run.id) if client else store.cancel(run.id)
        for device, booking in store.lab.bookings().items():
            if booking.user == name:
                client.release(device) if client else store.lab.book(device, None)
    return revoked
