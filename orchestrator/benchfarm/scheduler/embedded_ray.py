"""A private Ray that listens on loopback only and contacts nothing."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

from benchfarm.home import Home
from benchfarm.spec.inventory import Devices

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what keeps Ray on loopback.
    "RAY_AUTH_MODE": "token",  # Else any user of this machine could run code as us.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would take over SIGTERM.
    "RAY_process_group_cleanup_enabled": "0",  # Keeps Ray's workers in our process group, which dies as one.
    "RAY_memory_monitor_refresh_ms": "0",  # A model that fills the memory must cost its own worker, not the actor.
    # Less to wake up for beside a measurement.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum: files travel by gRPC.


def start_coordinator(
    home: Home, inventory: Devices, scratch: Path, agent_addresses: Callable[[], dict[str, str]]
) -> Callable[[], None]:
    """Returns a call that serves for as long as Ray lives, through any restarts of the actor."""
    ray = _start_ray(scratch)
    from benchfarm.scheduler.actor import Coordinator

    remote = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Coordinator)
    actor = remote.remote(home, inventory, agent_addresses())
    ray.get(actor.__ray_ready__.remote())
    return lambda: ray.get(actor.serve.remote())


def _start_ray(scratch: Path) -> Any:
    # The user's settings are meant for some other cluster, and could open ours to the network.
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(_SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray
    from ray._private.node import Node

    # No option turns these three off. The API server probes cloud metadata addresses even with usage statistics and
    # the dashboard disabled, and together they take a second. If Ray renames one, patch raises: it never starts unseen.
    with patch.multiple(Node, start_api_server=DEFAULT, start_monitor=DEFAULT, start_log_monitor=DEFAULT):
        ray.init(
            address="local",
            num_cpus=0,
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=str(scratch),
        )
    return ray
