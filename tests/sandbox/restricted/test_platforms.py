"""The library on a machine with nothing of Linux's, as far as this one can pretend to be that."""

import subprocess
import sys

ELSEWHERE = """
import importlib, os, pkgutil, select, signal, socket, sys
import builtins, codeagent, codeagent_guest

LINUX_ONLY = ("codeagent.sandbox.forked", "codeagent_guest.linux")
real_import = builtins.__import__

def blocking_import(name, scope=None, *rest, **named):
    importer = (scope or {}).get("__name__", "")
    posix = name in ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty")
    if importer.startswith("codeagent") and (posix or name.startswith(LINUX_ONLY)):
        raise ModuleNotFoundError(f"{importer} imports {name}")
    return real_import(name, scope, *rest, **named)

builtins.__import__ = blocking_import
for module in pkgutil.walk_packages(codeagent.__path__, "codeagent."):
    if not module.name.startswith(LINUX_ONLY) and "__main__" not in module.name and ".migrations." not in module.name:
        importlib.import_module(module.name)
for name in ("worker", "keeper"):
    importlib.import_module(f"codeagent_guest.restricted.{name}")

if sys.platform == "linux":
    sys.platform = "darwin"
    del os.fork, os.sysconf, select.poll, socket.MSG_NOSIGNAL

from codeagent import ChatAgent, CodeAgent, ParsedAgent
from codeagent.sandbox import RestrictedPythonRuntime
from codeagent.testing import ScriptedModel

assert ChatAgent(ScriptedModel(["Hello"])).answer("Hi") == "Hello"
assert ParsedAgent(list[int], model=ScriptedModel(["[1, 2]"])).answer("Count").obj == [1, 2]
with RestrictedPythonRuntime() as runtime:
    model = ScriptedModel(["```python\\nresult = sum(xs)\\n```"])
    agent = CodeAgent(model=model, output_type=int, symbols={"xs": [1, 2]}, runtime=runtime)
    assert (runtime.is_confined, agent.answer("Total?").value) == (False, 3)
"""


def test_the_library_imports_and_its_agents_work_without_linux():
    with subprocess.Popen([sys.executable, "-c", ELSEWHERE], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        # Under Wine, the pipe sometimes stays open after the process has ended.
        assert process.wait() == 0, process.stderr.read().decode()
