import logging
import os
import urllib.request
import uuid

import pytest
from storage.servers import Website

from ndfold.storage import failures
from ndfold.storage.formats.zarr import snapshots

# Set on import, before any fixture starts a cluster, so that worker processes inherit them.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_DISABLE_TELEMETRY="1",
)


@pytest.fixture(scope="session")
def s3_endpoint():
    """The URL of a real S3 server on loopback."""
    moto_server = pytest.importorskip("moto.server")
    pytest.importorskip("s3fs")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto_server.ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(s3_endpoint):
    """The URL of a fresh bucket, and the storage options that reach it."""
    bucket = f"bucket-{uuid.uuid4().hex[:12]}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{s3_endpoint}/{bucket}", method="PUT")).close()
    options = {
        "endpoint_url": s3_endpoint,
        "key": "dummy-key",
        "secret": "dummy-secret",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    return f"s3://{bucket}", options


@pytest.fixture(params=["threads", "cluster"])
def anywhere(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A web server on loopback that serves a folder. Retries in this process hardly pause."""
    monkeypatch.setattr(failures, "FIRST_PAUSE", 0.001)
    (tmp_path / "site").mkdir()
    with Website(tmp_path / "site") as server:
        yield server


@pytest.fixture
def huge(monkeypatch):
    """Has an array of a few chunks treated as one that has too many to record."""
    for name in "REQUESTS", "MOST_REQUESTS", "SAMPLED":
        monkeypatch.setattr(snapshots, name, 0)
