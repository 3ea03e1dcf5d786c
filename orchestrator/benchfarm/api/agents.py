"""`farm agent install`, `upgrade` and `uninstall`."""

import logging
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from benchfarm.api.agent_benchmark import benchmark
from benchfarm.api.fleet import held, owners_inventory
from benchfarm.fleet.install.connection import connect
from benchfarm.fleet.install.entries import Entries, read_entries
from benchfarm.fleet.install.outcome import Outcome
from benchfarm.fleet.install.passwords import Passwords, terminal_restored
from benchfarm.fleet.install.visit import Crew, Visit
from benchfarm.fleet.install.wheels import Wheelhouse
from benchfarm.home import Home
from benchfarm.plan.selection import matches
from benchfarm.spec.document import Document
from benchfarm.spec.errors import BadInput, FarmError, at_key, suggest
from benchfarm.spec.inventory import Devices

Verb = Literal["install", "upgrade", "uninstall"]
Notify = Callable[[str], None]
_AT_ONCE = 32
logging.getLogger("benchfarm.fleet").addHandler(logging.NullHandler())  # Its warnings are in the outcomes already.


def change_agents(
    home: Home, verb: Verb, inventory: Path | None, selectors: Sequence[str], notify: Notify
) -> list[Outcome]:
    """One outcome for each device. A device's failure raises nothing, and holds up no other."""
    passwords = Passwords()
    devices = select_remote(owners_inventory(home, inventory), selectors)
    entries = {} if verb == "uninstall" else entries_of(devices, inventory)
    outcomes = [Outcome(name) for name in devices]
    slots = threading.Semaphore(_AT_ONCE)

    def tell(text: str) -> None:
        with passwords.terminal:
            notify(text)

    def visit(outcome: Outcome) -> None:
        name = outcome.device
        try:
            with slots, connect(devices[name], passwords) as shell:
                tell(f"{name}: logged in as {shell.who}")
                on_board = Visit(crew, devices[name], shell, outcome)
                if verb == "uninstall":
                    on_board.uninstall()
                else:
                    on_board.install(entries[name], is_upgrade=verb == "upgrade")
        except (FarmError, BadInput, OSError) as error:
            outcome.fail(error)
            if verb == "uninstall":
                outcome.notes.append(f"its certificate still holds; `farm revoke {name}` ends that")
        except Exception as error:
            outcome.fail(f"a fault of benchfarm's own: {error!r}")
            raise
        tell(f"{name}: {outcome.status}")

    with tempfile.TemporaryDirectory(prefix="benchfarm-", ignore_cleanup_errors=True) as scratch, terminal_restored():
        wheelhouse = Wheelhouse(Path(scratch))
        crew = Crew(home, passwords, wheelhouse, tell, lambda name: held(home, name, lambda s: tell(f"{name}: {s}")))
        # Daemons, so that Ctrl-C need not wait for a board. There, the install script ends its step by itself.
        threads = [threading.Thread(target=visit, args=(outcome,), daemon=True) for outcome in outcomes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if verb != "uninstall":
            benchmark(home, devices, [each for each in outcomes if not each.error], Path(scratch), notify)
    return outcomes


def select_remote(inventory: Devices, selectors: Sequence[str]) -> Devices:
    """By name, glob or the inventory's labels: a board with no agent has no detected ones."""
    words = {name: [name, *(spec.labels or ())] for name, spec in inventory.items()}
    remote = {name: spec for name, spec in inventory.items() if not spec.is_local}
    chosen = set()
    for selector in selectors:
        found = {name for name in words if matches(selector, words[name])}
        if not found:
            known = (word for own in words.values() for word in own)
            raise BadInput(f'no device matches "{selector}"', suggest(selector, known, "names and labels"))
        if found.isdisjoint(remote):
            raise BadInput(f'"{selector}" has `host: local`', "Leave it out: the coordinator runs that agent itself.")
        chosen |= found
    if not remote:
        raise BadInput("the inventory has only local devices", "Add one with its `host`, or name another with -i.")
    return {name: spec for name, spec in remote.items() if name in chosen or not selectors}


def entries_of(devices: Devices, inventory: Path | None) -> dict[str, Entries]:
    document = Document.load(inventory or {}, "inventory")
    entries = {}
    for name, spec in devices.items():
        is_inherited = inventory and "install" not in (document.data["devices"].get(name) or {})
        with document.locating(), at_key(("defaults", "install") if is_inherited else ("devices", name, "install")):
            entries[name] = read_entries(spec.install)
    return entries
