"""Where a peer runs: its own virtual environment, and a network that has only loopback."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

from secure_fcil.files import cache_directory

FLOWER = "flwr[simulation]==1.42.0"
FLARE = "nvflare==2.9.0"
ROOT = Path(__file__).parents[2]
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}

# Ray listens on every interface. No process outlives the command either.
APART = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && "$@"', "sh"),
]


def peer_python(requirement: str) -> Path:
    """Made once. The peer's own pins come first, and what it lacks, such as torch, is this environment's."""
    folder = cache_directory("benchmarks") / requirement.replace("==", "-").replace("[simulation]", "")
    python = folder / "bin" / "python"
    link = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "shared.pth")
    if not link.exists():
        venv.create(folder, with_pip=True, clear=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "-qq", requirement], check=True)
    link.write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n")
    return python


def environment(python: Path) -> dict[str, str]:
    return os.environ | QUIET | {"PATH": os.pathsep.join([str(python.parent), os.environ["PATH"]])}
