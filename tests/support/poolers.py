"""PgBouncer in transaction mode, in front of a private PostgreSQL."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.support.runtimes import wait_until


@contextmanager
def pgbouncer(postgres_url):
    """Gives its URL. It has fewer connections to the server than a Store has to it, so clients swap them."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")):
        pytest.skip("PgBouncer is not installed")
    url = sa.make_url(postgres_url)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "users").write_text(f'"{url.username}" "{url.password}"\n')
        Path(folder, "ini").write_text(
            f"[databases]\n* = host={url.host} port={url.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}  # It refuses to run as root.
        if user:
            shutil.chown(folder, "nobody")
        with subprocess.Popen([program, "--quiet", "ini"], cwd=folder, **user) as process:
            try:
                wait_until(listens, 30)
                yield url.set(port=port).render_as_string(hide_password=False)
            finally:
                process.kill()
