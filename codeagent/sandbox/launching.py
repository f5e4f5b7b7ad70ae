"""How a guest program is started on this machine: as a new Python, with nothing of the host's."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import codeagent_guest
from codeagent.sandbox.libraries import package_folders
from codeagent.sandbox.worker import GUEST_ENVIRONMENT

# The guest's parent folder may be the user's project, so it is on the path only for the one import.
_BOOTSTRAP = """\
import importlib, json, sys
settings = json.loads(sys.argv.pop())
sys.path.append(settings["guest"])
import codeagent_guest
sys.path[-1:] = settings["packages"]
importlib.import_module(settings["module"]).main(settings)
"""

_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME", "SYSTEMROOT", "TZ")


def guest_command(module: str, settings: dict[str, Any]) -> list[str]:
    """Calls `main(settings)` in that module of the guest."""
    places = {
        "module": f"codeagent_guest.{module}",
        "guest": str(Path(codeagent_guest.__file__).parents[1]),
        "packages": package_folders(),
    }
    # -S and -P keep .pth files and the current folder, and so the user's project, off the path.
    return [sys.executable, "-S", "-P", "-X", "utf8", "-c", _BOOTSTRAP, json.dumps(settings | places)]


def guest_environment() -> dict[str, str]:
    return GUEST_ENVIRONMENT | {name: os.environ[name] for name in _INHERITED if name in os.environ}
