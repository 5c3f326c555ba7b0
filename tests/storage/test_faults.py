"""MinIO behind a proxy that fails, stalls, lies and refuses."""

import datetime
import json
import os
import time

import pytest

from jobkit.errors import ChangedError, CorruptError, StorageError
from jobkit.storage import download
from jobkit.storage.api import Storage
from jobkit.storage.digest import digest_of
from jobkit.storage.drivers import remote
from jobkit.storage.location import parse
from jobkit.storage.pool import map_in_threads
from jobkit.storage.settings import StorageSettings
from jobkit.storage.transfer import download_many, same_content, upload_many
from tests.support.fault_proxy import Reply, error_reply
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.stores import MIB, noise, once, read_tree, storage_at, write_tree
from tests.support.waiting import wait_until

LARGE = noise(9 * MIB)


@pytest.fixture(autouse=True)
def short_ranges(monkeypatch):
    monkeypatch.setattr(download, "PART", 3 * MIB)


@pytest.mark.slow
def test_a_tree_is_identical_through_errors_resets_and_cuts(proxy, root, driver, tmp_path):
    files = {"large": LARGE, **{f"{n % 3}/{n}": noise(3000 * n, n) for n in range(25)}}
    write_tree(tmp_path / "in", files)
    storage, received = storage_at(proxy.endpoint, driver), []
    proxy.errors = proxy.resets = proxy.cuts = 0.1
    upload_many(storage, tmp_path / "in", files, root)
    download_many(storage, root, storage.list(root), tmp_path / "out", on_bytes=received.append)
    assert read_tree(tmp_path / "out") == files
    assert sum(received) == sum(map(len, files.values()))
    assert set(proxy.faults()) == {"error", "reset", "cut"}


@pytest.mark.parametrize("fault", ["cut", pytest.param("stall", marks=pytest.mark.slow)])
def test_a_stream_resumes_where_it_stopped(proxy, root, driver, fault):
    storage, data = storage_at(proxy.endpoint, driver, patience=6), noise(MIB)
    storage.write_bytes(f"{root}/a", data)
    proxy.rule = once(fault)
    with storage.open(f"{root}/a") as stream:
        assert b"".join(iter(lambda: stream.read(1000), b"")) == data
    assert proxy.requests[-1].headers["Range"] == f"bytes={MIB // 2}-"


def test_an_outage_is_outlasted_or_reported(proxy, root):
    proxy.outage = True
    with pytest.raises(StorageError, match=rf"{root}/a: no answer from {proxy.endpoint}.*gave up"):
        storage_at(proxy.endpoint, patience=0.1).write_bytes(f"{root}/a", b"a")
    proxy.outage, proxy.rule = False, lambda _: "error" if proxy.faults()["error"] < 4 else None
    storage_at(proxy.endpoint).write_bytes(f"{root}/a", b"a")
    assert storage_at(proxy.endpoint).read_bytes(f"{root}/a") == b"a"


def test_a_refusal_is_not_retried(proxy, root, driver):
    proxy.rule = lambda _: error_reply(403, "AccessDenied")
    with pytest.raises(StorageError, match=f"{root}/a.*403 AccessDenied"):
        storage_at(proxy.endpoint, driver).read_bytes(f"{root}/a")
    assert proxy.count("GET", "a") == 1


def test_wrong_keys_and_a_missing_bucket_are_named(minio, root, driver):
    with pytest.raises(StorageError, match=r"SignatureDoesNotMatch.*Check the keys"):
        storage_at(minio.endpoint, driver, secret_key="wrong").stat(f"{root}/a")
    with pytest.raises(StorageError, match="NoSuchBucket"):
        list(storage_at(minio.endpoint, driver).list("s3://no-such-bucket/a"))


@pytest.fixture
def shift_clock(monkeypatch):
    """Sets this process's clock wrong, for jobkit and for the SDKs. MinIO keeps the true time."""
    true_time, shift = time.time, [0]

    class ShiftedDatetime(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.fromtimestamp(time.time(), tz)

        @classmethod
        def utcnow(cls):
            return cls.now(datetime.timezone.utc).replace(tzinfo=None)

    def shift_clock(seconds):
        shift[0] = seconds
        monkeypatch.setattr(time, "time", lambda: true_time() + shift[0])
        monkeypatch.setattr(datetime, "datetime", ShiftedDatetime)

    monkeypatch.setattr(remote, "_clock_leads", {})
    return shift_clock


def test_requests_are_signed_by_the_stores_clock_when_ours_jumps(proxy, root, driver, shift_clock):
    storage, refused = storage_at(proxy.endpoint, driver, patience=5), []
    storage.write_bytes(f"{root}/empty", b"")
    proxy.rewrite = lambda _, reply: reply.status == 403 and refused.append(reply)
    for jumps, seconds in enumerate([3600, -2 * 86400, 0], 1):
        shift_clock(seconds)
        assert abs(storage.age(f"{root}/empty")) < 120
        storage.write_bytes(f"{root}/a", b"%d" % seconds)
        assert storage.read_bytes(f"{root}/a") == b"%d" % seconds
        assert [info.key for info in storage.list(root)] == ["a", "empty"]
        assert len(refused) == jumps


def test_threads_that_meet_a_wrong_clock_together_all_go_on(proxy, root, shift_clock):
    storage = storage_at(proxy.endpoint)
    storage.write_bytes(f"{root}/empty", b"")
    shift_clock(3600)
    proxy.delay = 0.05
    assert all(map_in_threads(storage.stat, [f"{root}/empty"] * 8, 8))


def test_a_wrong_clock_does_not_hide_wrong_keys(proxy, root, shift_clock):
    shift_clock(3600)
    with pytest.raises(StorageError, match=r"SignatureDoesNotMatch.*Check the keys"):
        storage_at(proxy.endpoint, secret_key="wrong").stat(f"{root}/a")


def test_a_request_that_was_held_up_is_sent_again(proxy, root, driver):
    proxy.rule = once(error_reply(403, "RequestTimeTooSkewed"))
    storage_at(proxy.endpoint, driver).write_bytes(f"{root}/a", b"a")
    assert proxy.count("PUT") == 2


def test_keys_that_expire_between_parts_are_reloaded(proxy, root, driver, tmp_path):
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps({"access_key": "expiring", "secret_key": "dummy"}))

    def expire(request):
        if "expiring" not in request.headers["Authorization"]:
            return None
        if "uploads" in request.query:
            store = fresh.bucket(parse(root)).store
            upload = store.begin_upload("a", digest_of(LARGE))
            keys.write_text(json.dumps({"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}))
            return Reply(
                200,
                "<{0}><UploadId>{1}</UploadId></{0}>".format(
                    "InitiateMultipartUploadResult", upload
                ).encode(),
            )
        return error_reply(400, "ExpiredToken")

    fresh, proxy.rule = storage_at(proxy.endpoint), expire
    (tmp_path / "a").write_bytes(LARGE)
    Storage(StorageSettings(driver, proxy.endpoint, credentials_file=str(keys))).upload_file(
        tmp_path / "a", f"{root}/a"
    )
    assert fresh.read_bytes(f"{root}/a") == LARGE
    assert any("expiring" in r.headers["Authorization"] for r in proxy.requests if "partNumber" in r.query)


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
def test_our_digest_catches_a_wrong_byte(proxy, root, tmp_path, data):
    storage = storage_at(proxy.endpoint)
    storage.write_bytes(f"{root}/a", data)
    proxy.rule = lambda _: "flip"
    with pytest.raises(CorruptError):
        storage.download_file(f"{root}/a", tmp_path / "a", work_dir=tmp_path / "work")
    with pytest.raises(CorruptError), storage.open(f"{root}/a") as stream:
        stream.read()
    assert read_tree(tmp_path) == {}


@pytest.mark.parametrize("etag", [None, '"0123456789abcdef0123456789abcdef"', '"0123456789abcdef-3"'])
def test_foreign_objects_are_verified_whatever_their_etag(minio, proxy, root, tmp_path, etag):
    minio.client.put_object(Bucket=parse(root).bucket, Key="a", Body=b"foreign")
    storage = storage_at(proxy.endpoint)

    def other_etag(request, reply):
        reply.headers = {
            name: etag if name.lower() == "etag" else value for name, value in reply.headers.items()
        }

    def flip_first(request):
        del request.headers["If-Match"]
        return flip(request)

    flip = once("flip", lambda request: request.method == "GET")
    proxy.rule, proxy.rewrite = flip_first, etag and other_etag
    storage.download_file(f"{root}/a", tmp_path / "a", verify=True)
    assert (tmp_path / "a").read_bytes() == b"foreign" and proxy.faults() == {"flip": 1}
    assert same_content(storage, tmp_path / "a", f"{root}/a")
    (tmp_path / "a").write_bytes(b"FOREIGN")
    assert not same_content(storage, tmp_path / "a", f"{root}/a")


def test_a_size_other_than_the_listed_one_is_refused(minio, root, tmp_path):
    storage = storage_at(minio.endpoint)
    storage.write_bytes(f"{root}/a", b"1234")
    with pytest.raises(CorruptError, match="listed with 3 bytes"):
        download_many(storage, root, [info._replace(size=3) for info in storage.list(root)], tmp_path)
    assert read_tree(tmp_path) == {}


def test_versions_are_not_mixed_even_where_if_match_is_ignored(minio, proxy, root, tmp_path):
    behind = storage_at(minio.endpoint)
    behind.write_bytes(f"{root}/a", LARGE)

    def replace(request):
        del request.headers["If-Match"]
        if request.headers.get("Range", "").startswith(f"bytes={6 * MIB}-"):
            behind.write_bytes(f"{root}/a", LARGE[::-1])

    proxy.rule = replace
    with pytest.raises(ChangedError):
        storage_at(proxy.endpoint).download_file(f"{root}/a", tmp_path / "a")
    assert read_tree(tmp_path) == {}


@pytest.mark.parametrize(
    "foreign, meanwhile, fetched",
    [
        (False, "nothing", 1),
        (False, "damage", 2),
        (False, "replacement", 3),
        (True, "nothing", 1),
        (True, "restart", 3),
    ],
)
def test_a_large_file_resumes_from_its_sound_parts(
    minio, proxy, root, tmp_path, monkeypatch, foreign, meanwhile, fetched
):
    storage, work, data = storage_at(proxy.endpoint), tmp_path / "work", LARGE

    def refuse_the_last(request):
        if request.headers.get("Range", "").startswith(f"bytes={6 * MIB}-"):
            wait_until(lambda: next(work.glob("*.ranges")).read_text().count("\n") == 3)
            return error_reply(403, "AccessDenied")
        return None

    storage.write_bytes(f"{root}/a", data)
    if foreign:
        minio.client.put_object(Bucket=parse(root).bucket, Key="a", Body=data)
    proxy.rule = refuse_the_last
    with pytest.raises(StorageError, match="AccessDenied"):
        download_many(storage, root, storage.list(root), tmp_path / "dest", work_dir=work)
    assert read_tree(tmp_path / "dest") == {}
    if meanwhile == "damage":
        with next(work.glob("*.ranges")).with_suffix("").open("r+b") as partial:
            partial.write(b"lost in a power cut")
    if meanwhile == "restart":
        monkeypatch.setattr(download, "_boot_id", lambda: "another boot")
    if meanwhile == "replacement":
        data = LARGE[::-1]
        storage.write_bytes(f"{root}/a", data)
    proxy.rule, proxy.requests = None, []
    download_many(storage, root, storage.list(root), tmp_path / "dest", work_dir=work)
    assert read_tree(tmp_path / "dest") == {"a": data}
    assert proxy.count("GET", "a") == fetched and os.listdir(work) == []


def test_an_upload_whose_last_answer_is_lost_or_an_error_still_succeeds(proxy, root, driver, tmp_path):
    answers = [Reply(200, error_reply(500, "InternalError").body), "lose"]
    proxy.rule = lambda r: (
        answers.pop(0) if answers and r.method == "POST" and "uploadId" in r.query else None
    )
    (tmp_path / "a").write_bytes(LARGE)
    storage = storage_at(proxy.endpoint, driver)
    storage.upload_file(tmp_path / "a", f"{root}/a")
    assert not answers and storage.read_bytes(f"{root}/a") == LARGE


@pytest.mark.parametrize("step", ["uploads", "uploadId"])
def test_an_error_under_the_status_200_is_retried_whatever_its_code(proxy, root, driver, step, tmp_path):
    failure = Reply(200, b'<?xml version="1.0"?>\n  ' + error_reply(503, "ServiceUnavailable").body)
    proxy.rule = once(failure, lambda request: request.method == "POST" and step in request.query)
    (tmp_path / "a").write_bytes(LARGE)
    storage = storage_at(proxy.endpoint, driver)
    storage.upload_file(tmp_path / "a", f"{root}/a")
    assert storage.read_bytes(f"{root}/a") == LARGE and proxy.count("DELETE") == 0


def test_a_listing_is_retried_after_such_an_error_but_an_object_may_look_like_one(proxy, root):
    storage, text = storage_at(proxy.endpoint), error_reply(500, "InternalError").body
    storage.write_bytes(f"{root}/a", text)
    proxy.rule = once(Reply(200, text))
    assert [info.key for info in storage.list(root)] == ["a"] and storage.read_bytes(f"{root}/a") == text


def test_a_web_page_is_not_taken_for_an_empty_bucket(proxy, root, driver):
    proxy.rule = lambda _: Reply(200, b"<html><body>Sign in</body></html>")
    with pytest.raises(StorageError, match="does not answer as an object store"):
        list(storage_at(proxy.endpoint, driver, patience=2).list(root))
