"""Runs a Windows Python on one core, with servers from Linux: `python -m tests.support.wine CORE PYTHON ARGUMENT...`.

PostgreSQL and Redis answer on loopback. The tests' Docker engine answers on a named pipe, as Docker Desktop does. Wine
has no Unix sockets, so two relays meet on a loopback port. The engine grants root, so that port asks for a secret.
"""

import asyncio
import os
import secrets
import sys
from contextlib import closing, suppress
from functools import partial
from subprocess import PIPE


async def _copy(reader, writer, edit=bytes):
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**18):
            writer.write(edit(data))
            await writer.drain()


async def _on_windows(port, secret):
    async def relay(reader, writer):
        from_linux, to_linux = await asyncio.open_connection("127.0.0.1", port)
        to_linux.write(secret.encode())
        await asyncio.gather(_copy(reader, to_linux), _copy(from_linux, writer))

    loop, name = asyncio.get_running_loop(), rf"\\.\pipe\docker-{port}"
    await loop.start_serving_pipe(lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), relay), name)
    print(f"npipe:////./pipe/docker-{port}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


async def _on_linux(core, python, *arguments):
    from codeagent.sandbox import DockerRuntime
    from tests.support.databases import postgres_cluster
    from tests.support.docker_engine import docker_runtime, shared_engine
    from tests.support.threads import redis_server

    engine, secret = shared_engine(), secrets.token_hex()
    # The default image would be built on one from a registry. The tests' own has a name of the same length.
    default_image = DockerRuntime(engine=engine.address)._engine()._base_name().encode()
    test_image = docker_runtime()._engine().obtain_image().encode()

    async def relay(reader, writer):
        with closing(writer), suppress(EOFError):
            if secrets.compare_digest(await reader.readexactly(len(secret)), secret.encode()):
                from_engine, to_engine = await asyncio.open_unix_connection(engine.folder / "socket")
                requests = _copy(reader, to_engine, lambda data: data.replace(default_image, test_image))
                await asyncio.gather(requests, _copy(from_engine, writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    wine = partial(asyncio.create_subprocess_exec, "taskset", "--cpu-list", core, "wine")
    pipe = await wine(python, "-P", __file__, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    pipe.stdin.write(f"{server.sockets[0].getsockname()[1]} {secret}\n".encode())
    address = (await pipe.stdout.readline()).decode().strip()
    assert address, await pipe.stderr.read()
    with postgres_cluster() as postgres, redis_server() as redis:
        servers = {"DOCKER_HOST": address, "LINUX_DOCKER": address, "LINUX_POSTGRES": postgres, "LINUX_REDIS": redis}
        status = await (await wine(python, *arguments, env=os.environ | servers)).wait()
    await pipe.communicate(b"")
    return status


if __name__ == "__main__":
    sys.exit(asyncio.run(_on_windows(*input().split()) if sys.platform == "win32" else _on_linux(*sys.argv[1:])))
