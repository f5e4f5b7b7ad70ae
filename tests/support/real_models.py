"""A small real model, in process and behind real servers. `.ci/model-servers` installs the servers."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from codeagent.core.errors import ConfigurationError
from codeagent.models.local import weights_folder
from tests.support.windows import skip_on_windows_for_lack_of

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "codeagent-ci"
_CHATML = """{{- range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""


def small_model_folder():
    pytest.importorskip("huggingface_hub")
    try:
        return weights_folder(SMALL_MODEL)
    except ConfigurationError as error:
        pytest.skip(str(error))


@contextmanager
def ollama_server():
    """Gives the address of an Ollama that has the small model under the name "small"."""
    ollama, port, home = _program("ollama"), _free_port(), CACHE / "ollama"
    home.mkdir(parents=True, exist_ok=True)
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with _serving([ollama, "serve"], f"http://127.0.0.1:{port}", "/", env) as url:
        if subprocess.run([ollama, "show", "small"], env=env, capture_output=True).returncode:
            weights = home / "weights"  # Ollama does not follow the links in the hub's cache.
            shutil.copytree(small_model_folder(), weights, dirs_exist_ok=True)
            (home / "Modelfile").write_text(f'FROM {weights}\nTEMPLATE """{_CHATML}"""\nPARAMETER stop <|im_end|>\n')
            subprocess.run(
                [ollama, "create", "-q", "q8_0", "small"], cwd=home, env=env, check=True, capture_output=True
            )
            shutil.rmtree(weights)
        yield url


@contextmanager
def llama_server(context):
    """Gives the address of a llama-server that runs the GGUF file which Ollama made."""
    program, port = _program("llama-server"), _free_port()
    with ollama_server():
        weights = max((CACHE / "ollama/.ollama/models/blobs").iterdir(), key=lambda path: path.stat().st_size)
    arguments = f"--host 127.0.0.1 --port {port} --ctx-size {context} --parallel 1 --threads 1 --offline --no-warmup"
    arguments += " --chat-template chatml --override-kv tokenizer.ggml.pre=str:smollm"
    with _serving([program, "--model", weights, *arguments.split()], f"http://127.0.0.1:{port}", "/health") as url:
        yield f"{url}/v1"


def _program(name):
    skip_on_windows_for_lack_of(f"the Linux build of {name}")
    return shutil.which(name, path=CACHE / "programs" / name / "bin") or pytest.skip(
        f"run .ci/model-servers to get {name}"
    )


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _serving(command, url, ready_path, env=None):
    process = psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 90
        while not _answers(url + ready_path):
            assert process.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
            time.sleep(0.05)
        yield url
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()
        process.wait()


def _answers(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).close()
    except OSError:
        return False
    return True
