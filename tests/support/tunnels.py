"""A CONNECT or SOCKS5 proxy that wants the login me:p@ss, and joins every client to one loopback port."""

import asyncio
import threading
from contextlib import contextmanager, suppress


async def _connect(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    if b"Basic bWU6cEBzcw==" not in head:
        return writer.write(b"HTTP/1.1 407 Log in\r\nContent-Length: 0\r\n\r\n")
    writer.write(b"HTTP/1.1 200 Connection")
    await asyncio.sleep(0.01)  # So that the reply comes in two pieces.
    writer.write(b" established\r\n\r\n")
    return head.split()[1].decode()


async def _socks(reader, writer):
    assert await reader.readexactly(3) == b"\x05\x01\x02"
    writer.write(b"\x05\x02")
    if await reader.read(600) != b"\x01\x02me\x04p@ss":
        return writer.write(b"\x01\x01")
    writer.write(b"\x01\x00")
    wish = await reader.read(600)
    writer.write(b"\x05\x00\x00\x01" + bytes(6))
    return f"{wish[5:-2].decode()}:{int.from_bytes(wish[-2:])}"


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
    writer.close()


@contextmanager
def tunnelling(kind, port, tls=None):
    """Gives the proxy's port, and a list of the addresses that clients were let through to."""
    asked, open_writers = [], []

    async def serve(reader, writer):
        open_writers.append(writer)
        if address := await (_socks if kind.startswith("socks") else _connect)(reader, writer):
            asked.append(address)
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            open_writers.append(far_writer)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    async def stop():
        server.close()
        for writer in open_writers:
            with suppress(AttributeError):  # A TLS transport that has closed.
                writer.transport.abort()
        await asyncio.sleep(0)

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        server = runner.run(asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls if kind == "https" else None))
        loop = runner.get_loop()
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield server.sockets[0].getsockname()[1], asked
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            runner.run(stop())
