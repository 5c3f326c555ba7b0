"""The stored listing of an input holds on each route to the bucket."""

import io

import pytest
from boto3.s3.transfer import TransferConfig

import jobkit
from jobkit.client.config.session import Session
from tests.support.backend_contract import PATIENCE, finish, log_of
from tests.support.modelarts.fixtures import BARE_IMAGE, MOXING_IMAGE

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SCRIPT = """
import os, pathlib, sys
data, attempt = pathlib.Path(os.environ["JOBKIT_INPUT_DATA"]), os.environ["JOBKIT_ATTEMPT"]
print("attempt", attempt, "reads", sorted(path.read_text() for path in data.iterdir()))
sys.exit(attempt != "4")
"""


@pytest.mark.parametrize("route", ["channels", "moxing", "keys"])
def test_new_pods_get_the_listed_data_or_an_error(cloud, submit, minio, s3_bucket, route):
    def put(key, content):
        minio.client.put_object(Bucket=s3_bucket, Key=f"data/{key}", Body=content)

    put("labels", b"old")
    handle = submit(
        SCRIPT,
        inputs={"data": f"obs://{s3_bucket}/data/"},
        resources={"nodes": 2 if route == "channels" else 1},
        options={"storage": route, "image": MOXING_IMAGE if route == "moxing" else BARE_IMAGE},
    )
    finish(handle, "failed")
    put("README", b"added")
    finish(handle.resume(), "failed")
    assert "attempt 2 reads ['old']" in log_of(handle)
    put("labels", b"new")
    finish(handle.resume(), "failed")
    assert "data/labels" in handle.status().message and "--refresh-inputs" in handle.status().message
    finish(handle.resume(refresh_inputs=True))
    assert "attempt 4 reads ['added', 'new']" in log_of(handle)


@pytest.mark.parametrize("image", [BARE_IMAGE, MOXING_IMAGE])
def test_trials_that_the_platform_downloads_for_get_the_sweeps_data_or_an_error(
    cloud, submit, minio, s3_bucket, image
):
    def put(key, content, in_parts=False):
        config = TransferConfig(multipart_threshold=1 if in_parts else 1 << 30)
        minio.client.upload_fileobj(io.BytesIO(content), s3_bucket, f"data/{key}", Config=config)

    def retry_unlisted():
        """The second trial is as one that failed before it listed anything."""
        storage = Session().storage
        for folder in ("listings", "carried/listings"):
            storage.delete_folder(f"{sweep.runs[1].url}/{folder}")
        return sweep.runs[1].resume().wait(PATIENCE).message

    put("labels", b"old")
    put("shard", b"one", in_parts=True)
    job = submit.file(
        SCRIPT,
        run="python train.py ${{params}}",
        params={"x": 0},
        inputs={"data": f"obs://{s3_bucket}/data/"},
        image=image,
    )
    sweep = jobkit.sweep(job, grid="x=1,2", backend="modelarts")
    sweep.wait(PATIENCE)
    put("README", b"added")
    retry_unlisted()
    assert "attempt 2 reads ['old', 'one']" in log_of(sweep.runs[1])
    put("shard", b"two", in_parts=True)
    assert "data/shard has changed" in retry_unlisted()
    put("labels", b"new")
    assert "data/labels has changed" in retry_unlisted()
