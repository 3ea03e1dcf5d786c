"""`farm agent`: putting agents on boards."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from benchfarm.cli import options as o
from benchfarm.cli.output import Output, tell

if TYPE_CHECKING:
    from benchfarm.api.agents import Verb

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Put agents on boards, over SSH or by hand.")
DevicesArgument = Annotated[
    o.Texts, typer.Argument(metavar="[DEVICE]...", help="Names, globs or the inventory's labels. Default: all.")
]


def _add_ssh_command(verb: "Verb", summary: str) -> None:
    def command(
        devices: DevicesArgument = None,
        inventory: o.InventoryOption = None,
        format_: o.ListFormatOption = o.ListFormat.table,
        save: o.SaveOption = None,
    ) -> None:
        output = Output(format_, save)
        from benchfarm.api.agents import change_agents
        from benchfarm.home import Home
        from benchfarm.reports.agents import outcome_listing

        outcomes = change_agents(Home.of_user(), verb, inventory, devices or (), tell)
        output.listing(outcome_listing(outcomes))
        raise typer.Exit(1 if any(outcome.error for outcome in outcomes) else 0)

    passwords = "Passwords are asked for, or read from FARM_SSH_PASSWORD, FARM_SSH_PASSPHRASE and FARM_SUDO_PASSWORD."
    app.command(verb, help=f"{summary}\n\n{passwords}")(command)


_add_ssh_command("install", "Install or mend agents over SSH. It is safe to repeat.")
_add_ssh_command("upgrade", "Bring agents and their wheels up to date, between jobs.")
_add_ssh_command("uninstall", "Remove agents, and revoke their certificates.")


@app.command()
def bundle(
    device: Annotated[str | None, typer.Argument(help="Gives the settings and, over SSH, the platform.")] = None,
    inventory: o.InventoryOption = None,
    arch: Annotated[str | None, typer.Option(metavar="A", help="aarch64 or x86_64. No SSH is used then.")] = None,
    python: Annotated[str | None, typer.Option(metavar="3.N", help="The board's Python.")] = None,
    glibc: Annotated[str | None, typer.Option(metavar="2.N", help="The board's, or older. Default: 2.31.")] = None,
    install: Annotated[o.Texts, typer.Option(metavar="ENTRY", help="As the inventory's. May repeat.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE")] = Path("benchfarm-agent.tar.gz"),
) -> None:
    """Write an archive that installs an agent with no network."""
    from benchfarm.api.agent_bundles import stated_platform, write_bundle
    from benchfarm.home import Home

    stated = stated_platform(arch, python, glibc)
    platform = write_bundle(Home.of_user(), inventory, device, stated, install or None, out, tell)
    print(
        f"Wrote {out}, for {platform}.\nNext: farm agent enroll DEVICE --out DIR. Carry both to the board, and there:"
    )
    print(f"  tar -xf {out.name} && sudo python3 benchfarm-agent/install.py --credentials DIR")


@app.command()
def enroll(
    device: Annotated[str, typer.Argument(help="Its name in the inventory.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets ca.pem, cert.pem and key.pem.")],
) -> None:
    """Write a device's credentials, for an agent that you install yourself."""
    from benchfarm.api.agent_bundles import enroll
    from benchfarm.home import Home

    enroll(Home.of_user(), device, out)
    print(f"Wrote the credentials of {device} to {out}. Whoever has them can pose as that device.")
