"""The hosts of a job."""

from __future__ import annotations

import ipaddress
import json
import os
from dataclasses import dataclass, field
from typing import Any

from unipool import _unipool


@dataclass
class Host:
    """Where one rank runs: its name for ssh, its addresses, and its RDMA devices toward each rank."""

    rank: int
    ssh_hostname: str
    ips: list[str]
    rdma: list[str | list[str] | None]


@dataclass
class Hostfile:
    """The hosts of all ranks, with the backend and the variables that they should run with."""

    hosts: list[Host]
    backend: str = ""
    envs: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """The contents of a file that describes it."""
        hosts = [{"ssh": host.ssh_hostname, "ips": host.ips, "rdma": host.rdma} for host in self.hosts]
        return {"backend": self.backend, "envs": self.envs, "hosts": hosts}

    @classmethod
    def from_file(cls, hostfile: str | os.PathLike[str]) -> Hostfile:
        """Reads a file. A `ValueError` names the entry at fault."""
        checked = json.loads(_unipool._check_hostfile(hostfile))
        hosts = [Host(rank, h["ssh"], h["ips"], h["rdma"]) for rank, h in enumerate(checked["hosts"])]
        return cls(hosts, checked["backend"], checked["envs"])

    @classmethod
    def from_list(cls, hostlist: str, repeats: int = 1) -> Hostfile:
        """`repeats` ranks on each of the hosts, which commas separate."""
        names = [name.strip() for name in hostlist.split(",") for _ in range(repeats)]
        return cls([Host(rank, name, [name] if _is_ip(name) else [], []) for rank, name in enumerate(names)])


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
