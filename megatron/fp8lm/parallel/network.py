"""Joining a job of several ranks, with gloo on a network interface that the other nodes can reach.

Every job has gloo groups, for agreements on the host. Left alone, gloo listens on the address of the host's own name,
which on Debian and in many containers is a loopback one; it reads neither MASTER_ADDR nor NCCL_SOCKET_IFNAME.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist

from megatron.fp8lm.errors import UserError

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def launch_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The job's key-value store from torchrun's environment, this process's rank, and the number of ranks."""
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise UserError(
            f"this is one of several ranks, but {' and '.join(missing)} is not set: launch with torchrun or srun, or "
            "give mpirun's ranks the name of rank 0's node in MASTER_ADDR"
        )
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    return store, rank, size


def join_world(backend: str, timeout: timedelta) -> None:
    """Make the default process group from torchrun's environment. Across nodes, this sets GLOO_SOCKET_IFNAME."""
    store, rank, size = launch_store(timeout)
    if os.environ.get("LOCAL_WORLD_SIZE") != str(size):
        interface = interface_to_master(os.environ["MASTER_ADDR"], dist.PrefixStore("routes", store), rank, size)
        if interface is not None and not os.environ.get(GLOO_INTERFACE):
            os.environ[GLOO_INTERFACE] = interface
    dist.init_process_group(
        backend, store=dist.PrefixStore("world", store), rank=rank, world_size=size, timeout=timeout
    )


def interface_to_master(master: str, store: dist.Store, rank: int, size: int) -> str | None:
    """Collective. The interface that leads to the host `master`, or None if there is no route or all are on loopback.

    On that host itself the name may stand for loopback, so its ranks ask by what address the others know it.
    """
    route = _route(master)
    outward = route is not None and not ipaddress.ip_address(route[1]).is_loopback
    store.set(str(rank), route[1] if route is not None and outward else "")
    if not outward:
        known_as = next(filter(None, (store.get(str(other)) for other in reversed(range(size)))), None)
        route = None if known_as is None else _route(known_as.decode())
    if route is None:
        return None
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == route[0].partition("%")[0] for entry in addresses):
            return str(name)
    return None


def _route(host: str) -> tuple[str, str] | None:
    """This node's address on the way to `host`, and the host's. Connecting a UDP socket sends no packet."""
    try:
        candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0], str(address[0])
        except OSError:
            continue
    return None


def gloo_setup_failure(error: BaseException) -> str | None:
    """What to tell the user if `error` arose while gloo was connecting its ranks."""
    if "Unable to find interface for: [127." in str(error):
        return "needs a loopback interface, even in a job of one, and it is down: run `ip link set lo up`"
    if not any(sign in str(error) for sign in ("connectFullMesh", "Unable to find address for")):
        return None
    interface = os.environ.get(GLOO_INTERFACE)
    used = f"the network interface {interface}" if interface else "the address of this host's name"
    return (
        f"could not connect to the other ranks over gloo, using {used}. If they are all running, set {GLOO_INTERFACE} "
        f"to an interface that every node can reach (this one has {', '.join(psutil.net_if_addrs())})"
    )
