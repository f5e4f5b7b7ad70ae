"""DockerRuntime: how much ordinary Python it gets right, and how fast, beside llm-sandbox in a warm container.

Both use the data image, on the engine that `.ci/docker` prepares.
"""

import numpy as np
import pandas as pd
from llm_sandbox import SandboxSession

from benchmarks.measure import compare, median_ms, report
from benchmarks.sandbox import GROUPBY, correctness, run
from tests.support.docker_engine import NO_LANDLOCK, docker_runtime, shared_engine


def beside_llm_sandbox(shared, alone):
    client = shared_engine().client
    image = client.containers.get(run(shared, "import os; os.uname().nodename")).image.tags[0]
    container = {"command": "sleep infinity", "stop_signal": "SIGKILL", "network_mode": "none"}
    options = {"keep_template": True, "skip_environment_setup": True, "runtime_configs": container}
    with SandboxSession(client=client, image=image, lang="python", **options) as session:

        def peer(code):
            done = session.run(code)
            assert done.exit_code == 0, done.stderr

        for work, code, peer_repeats in [("Trivial code", "1 + 1", 20), ("A pandas groupby", GROUPBY, 5)]:
            peers = {"llm-sandbox in a warm container": median_ms(lambda code=code: peer(code), peer_repeats)}
            ours = median_ms(lambda code=code: run(shared, code), 100)
            compare(f"{work} in a fresh sandbox, back to back", "ms", ours, peers)
            ours = median_ms(lambda code=code: run(alone, code), 3, pause=2)
            compare(f"{work} in a container of its own, started ahead", "ms", ours, peers)
            ours = median_ms(lambda code=code: [run(alone, code) for _ in range(6)], 1) / 6
            compare(f"{work} in a container of its own, back to back", "ms", ours, peers)
            alone.close()


def large_frame(runtime, rows=1_000_000):
    frame = pd.DataFrame({"id": np.arange(rows), "price": np.random.default_rng(0).random(rows), "city": "Lisbon"})
    pd.testing.assert_frame_equal(run(runtime, "df", {"df": frame}), frame)
    report("A million-row frame in and out", f"{median_ms(lambda: run(runtime, 'df', {'df': frame}), 5):.0f} ms")


def cold_start():
    def first_run():
        with docker_runtime() as runtime:
            run(runtime, "1 + 1")

    report("Starting a runtime, a first run, and closing it", f"{median_ms(first_run, 3):.0f} ms")


if __name__ == "__main__":
    with docker_runtime() as shared, docker_runtime(oci_runtime=NO_LANDLOCK) as alone:
        correctness(shared)
        beside_llm_sandbox(shared, alone)
        large_frame(shared)
    cold_start()
