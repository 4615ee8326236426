"""An S3 server on loopback: SeaweedFS if `weed` is on the PATH, or else moto."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from unittest import mock

LOOPBACK, KEY, SECRET = "127.0.0.1", "made-up-key", "made-up-secret"
_SERVICES = ("master", "volume", "filer", "s3")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def _command(folder, port, others):
    if not (weed := shutil.which("weed")):
        return [sys.executable, "-m", "moto.server", "-H", LOOPBACK, "-p", str(port)]
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, others)) | {"s3.port": port, "s3.port.iceberg": 0}
    return [
        *(weed, "server", "-s3", "-dir=.", "-s3.config=s3.json", f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"),
        *("-master.electionTimeout=500ms", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={number}" for name, number in ports.items()),
    ]


@contextlib.contextmanager
def serving(folder):
    """Yields a bucket's URL. The environment has all that a client needs, so that it looks nowhere else."""
    port, *others = _free_ports(1 + 2 * len(_SERVICES))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    environment |= {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": f"{LOOPBACK},localhost",
        "no_proxy": f"{LOOPBACK},localhost",
    }
    with open(folder / "log", "wb") as log, mock.patch.dict(os.environ, environment, clear=True):
        import s3fs

        server = subprocess.Popen(_command(folder, port, others), cwd=folder, stdout=log, stderr=log)
        try:
            s3fs.S3FileSystem.clear_instance_cache()
            bucket, deadline = f"test-{secrets.token_hex(4)}", time.monotonic() + 120
            while not _is_ready(port, bucket):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
                time.sleep(0.2)
            yield f"s3://{bucket}"
        finally:
            server.kill()
            server.wait()
            s3fs.S3FileSystem.clear_instance_cache()


def client():
    """It has no thread of its own, so ranks can be forked afterwards."""
    import botocore.session

    return botocore.session.Session().create_client("s3")


def _is_ready(port, bucket):
    from botocore.exceptions import BotoCoreError, ClientError

    with contextlib.suppress(OSError, BotoCoreError, ClientError), socket.create_connection((LOOPBACK, port)):
        store = client()
        with contextlib.suppress(ClientError):
            store.create_bucket(Bucket=bucket)
        store.put_object(Bucket=bucket, Key="ready", Body=b"x" * 4096)
        return True
    return False
