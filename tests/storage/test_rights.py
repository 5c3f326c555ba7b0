"""Reading with no keys, and with keys that open only one folder."""

import json

import boto3
import pytest

from jobkit.errors import NotFoundError, StorageError, UsageError
from jobkit.staging.sync import sync
from jobkit.storage.api import Storage
from jobkit.storage.location import parse
from jobkit.storage.settings import StorageSettings
from tests.support.fault_proxy import error_reply
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.stores import read_tree, storage_at


@pytest.fixture
def filled(minio, root):
    for key in ("team/ada/data/a", "team/adam", "team/bob/b"):
        storage_at(minio.endpoint).write_bytes(f"{root}/{key}", b"x")
    return root


def only_ada(root, **who):
    bucket = f"arn:aws:s3:::{parse(root).bucket}"
    listing = {"Action": ["s3:ListBucket"], "Condition": {"StringLike": {"s3:prefix": ["team/ada/*"]}}}
    objects = {"Action": ["s3:GetObject", "s3:PutObject"], "Resource": [f"{bucket}/team/ada/*"]}
    rules = [{"Effect": "Allow", "Resource": [bucket], **who, **rule} for rule in (listing, objects)]
    return json.dumps({"Version": "2012-10-17", "Statement": rules})


@pytest.mark.parametrize("scheme, chosen", [("s3", "auto"), ("obs", "obs")])
def test_a_public_folder_is_read_without_keys_and_never_written(
    minio, proxy, filled, scheme, chosen, tmp_path
):
    minio.client.put_bucket_policy(
        Bucket=parse(filled).bucket, Policy=only_ada(filled, Principal={"AWS": ["*"]})
    )
    storage, root = (
        Storage(StorageSettings(chosen, proxy.endpoint), patience=1),
        filled.replace("s3", scheme, 1),
    )
    sync(f"{root}/team/ada", str(tmp_path / "copy"), storage=storage)
    assert read_tree(tmp_path / "copy" / "data") == {"a": b"x"}
    with pytest.raises(UsageError, match=f"No keys were found for {scheme}://.*not public"):
        storage.read_bytes(f"{root}/team/bob/b")
    with pytest.raises(UsageError, match=r"No keys.*cannot be written"):
        storage.write_bytes(f"{root}/team/ada/new", b"")
    assert proxy.count("PUT") == 0 and not any("Authorization" in one.headers for one in proxy.requests)
    assert storage.settings.environment([scheme])[1] == {}


def test_keys_for_one_folder_work_with_and_without_its_last_slash(minio, filled, driver, tmp_path):
    own = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    sts = boto3.client("sts", endpoint_url=minio.endpoint, region_name="us-east-1", **own)
    keys = sts.assume_role(RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="ada", Policy=only_ada(filled))
    names = {"access_key": "AccessKeyId", "secret_key": "SecretAccessKey", "session_token": "SessionToken"}
    storage = storage_at(
        minio.endpoint, driver, **{ours: keys["Credentials"][aws] for ours, aws in names.items()}
    )
    for number, folder in enumerate(["team/ada", "team/ada/"]):
        sync(f"{filled}/{folder}", str(tmp_path / str(number)), storage=storage)
        assert read_tree(tmp_path / str(number) / "data") == {"a": b"x"}
    for closed in ("team/adam", "team/bob", "team/nobody"):
        with pytest.raises(StorageError, match="AccessDenied"):
            storage.stat(f"{filled}/{closed}")


def test_a_denied_object_is_missing_only_if_the_listing_lacks_it(proxy, filled, driver):
    proxy.rule = lambda request: error_reply(403, "AccessDenied") if request.key else None
    storage = storage_at(proxy.endpoint, driver)
    with pytest.raises(NotFoundError):
        storage.read_bytes(f"{filled}/team/ada/data/b")
    with pytest.raises(StorageError, match="AccessDenied"):
        storage.stat(f"{filled}/team/adam")
