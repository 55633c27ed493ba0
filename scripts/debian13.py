"""A Debian 13 system in .tools, for Wine 10, Mesa 25 and Intel's compiler. Making it needs root."""

import shutil
import subprocess
import sys
from pathlib import Path

from provide_driver import apt_install

PROJECT = Path(__file__).parents[1].resolve()
TREE = PROJECT / ".tools/debian13"


def inside(*command: str | Path, **variables: str | Path) -> list[str]:
    """The command line that runs a command there. The project and /tmp keep their paths."""
    shared = [("--bind", x, x) for x in ("/tmp", PROJECT)]
    shared += [("--ro-bind", x, x) for x in ("/etc/resolv.conf", "/etc/hosts", "/sys/devices")]
    shared += [("--setenv", *x) for x in ({"PATH": "/usr/sbin:/usr/bin"} | variables).items()]
    start = "bwrap", "--bind", TREE, "/", "--dev", "/dev", "--proc", "/proc", "--die-with-parent"
    return [str(x) for part in (start, *shared, command) for x in part]


def provide(*packages: str) -> None:
    if not (done := TREE / ".bootstrapped").exists():
        tools = {"debootstrap": "debootstrap", "bwrap": "bubblewrap"}
        missing = [package for program, package in tools.items() if not shutil.which(program)]
        if missing and not apt_install(*missing):
            sys.exit(f"Install {' and '.join(missing)}, and run this as root.")
        print("Installing Debian 13 into .tools", flush=True)
        shutil.rmtree(TREE, ignore_errors=True)
        _quietly(["debootstrap", "--variant=minbase", "trixie", str(TREE)])
        done.touch()
    if subprocess.run(inside("dpkg", "-s", *packages), capture_output=True).returncode:
        print(f"Installing {', '.join(packages)} there", flush=True)
        apt = "apt-get", "-o", "APT::Sandbox::User=root", "-y", "-qq"
        for action in (["update"], ["install", "--no-install-recommends", *packages]):
            _quietly(inside(*apt, *action, DEBIAN_FRONTEND="noninteractive"))


def _quietly(command: list[str]) -> None:
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
