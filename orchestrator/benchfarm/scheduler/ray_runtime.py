"""The Ray that holds the coordinator: an existing cluster, or a private one on loopback that contacts nothing."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

import benchfarm_agent
from benchfarm.scheduler.presence import Settings
from benchfarm.spec.errors import FarmError

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what keeps Ray on loopback.
    "RAY_AUTH_MODE": "token",  # Else any user of this machine could run code as us.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would take over SIGTERM.
    "RAY_process_group_cleanup_enabled": "0",  # Keeps Ray's workers in our process group, which dies as one.
    "RAY_memory_monitor_refresh_ms": "0",  # A model that fills the memory must cost its own worker, not the actor.
    "RAY_worker_niceness": "0",  # Or any other work on this machine would keep all devices waiting.
    # Less to wake up for beside a measurement.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
_ALSO_FOR_CLUSTERS = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER")
_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum: files travel by gRPC.


def start_coordinator(settings: Settings, ray_address: str | None, scratch: Path, prepare: Callable[[], None]) -> Any:
    """Returns the actor, which Ray restarts for as long as this process lives."""
    ray = _join_cluster(ray_address) if ray_address else _start_own(scratch)
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from benchfarm.scheduler.actor import Coordinator

    prepare()
    beside_home = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=beside_home)(Coordinator)
    actor = remote.remote(settings)
    ray.get(actor.__ray_ready__.remote())
    return actor


def _join_cluster(address: str) -> Any:
    os.environ.update({name: _SETTINGS[name] for name in _ALSO_FOR_CLUSTERS})
    import ray

    packages = [str(Path(__file__).parents[1]), str(Path(benchfarm_agent.__file__).parent)]
    try:
        ray.init(address=address, log_to_driver=False, runtime_env={"py_modules": packages})
    except (ConnectionError, RuntimeError) as error:
        mend = f"This machine must be one of its nodes (`ray start --address {address}`), with the same Ray and Python"
        raise FarmError(f"cannot join the Ray cluster. {mend}. Ray says: {' '.join(str(error).split())}") from None
    return ray


def _start_own(scratch: Path) -> Any:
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
