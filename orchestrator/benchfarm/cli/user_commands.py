"""Commands about who is let in."""

from pathlib import Path
from typing import Annotated

import typer

from benchfarm.cli.output import open_session, tell

user_app = typer.Typer(no_args_is_help=True, help="Users on other machines.", rich_markup_mode=None)


@user_app.command()
def enroll(name: str, out: Annotated[Path, typer.Option(metavar="FILE", help="A new file, to keep secret.")]) -> None:
    """Write the credentials with which a user reaches `farm up --listen`."""
    from benchfarm.api.users import enroll_user
    from benchfarm.home import Home

    enroll_user(Home.of_user(), name, out.expanduser())
    tell(f"wrote {out}: on {name}'s machine, set FARM_CREDENTIALS to it, and FARM_ADDRESS to this coordinator")


@user_app.command("list")
def list_users() -> None:
    """Print the enrolled users."""
    from benchfarm.api import users
    from benchfarm.home import Home

    for name in users.list_users(Home.of_user()):
        print(name)


def revoke(name: Annotated[str, typer.Argument(help="A user or a device.")]) -> None:
    """Shut out every certificate of this name, at once. A user's unfinished runs are cancelled."""
    from benchfarm.api import users

    with open_session() as session:
        tell(f"revoked the {' and the '.join(users.revoke(session, name))} {name}")
