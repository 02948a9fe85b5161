"""Runs a Ray cluster of two nodes on loopback, and prints its address. Ends with its stdin."""

import os
import sys
from pathlib import Path

TINY_STORE = 80 * 1024**2


def offline_environment(home):
    """Keeps Ray from reporting its use and from asking anything outside for an address."""
    # Without this file Ray asks the clouds' metadata services, even with reporting off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # or it reports that reporting is off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, with no look for a route outside
        "RAY_memory_monitor_refresh_ms": "0",
    }


def no_accelerators():
    """A count that is given is not probed for, and that for TPUs would ask a metadata service."""
    from ray._private.accelerators import get_all_accelerator_resource_names

    return {name: 0 for name in get_all_accelerator_resource_names() if name != "GPU"}


def main():
    from ray.cluster_utils import Cluster

    assert Path.home().joinpath("ray_bootstrap_config.yaml").exists()
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    cluster = Cluster()
    try:
        for name in ("left", "right"):
            head = {} if cluster.head_node else {"include_dashboard": False, "no_monitor": True}
            cluster.add_node(
                node_ip_address="127.0.0.1",
                num_cpus=1,
                num_gpus=0,
                resources={name: 100, **no_accelerators()},
                object_store_memory=TINY_STORE,
                **head,
            )
        print("READY", cluster.address, os.environ.get("RAY_AUTH_MODE", "disabled"), flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
