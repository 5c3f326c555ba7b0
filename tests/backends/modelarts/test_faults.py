"""The API misbehaves. Jobs stay in the queue, so no pod runs here."""

import dataclasses
import json
import ssl
import time

import pytest
import trustme

from jobkit.api.functions import get_run, list_runs
from jobkit.backends.modelarts.api import Api
from jobkit.backends.modelarts.connection import connect
from jobkit.backends.modelarts.transport import ADVICE, refusal
from jobkit.errors import BackendError, UsageError
from jobkit.storage.settings import StorageSettings
from tests.support.cli import jobkit
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.modelarts.fixtures import stand_in
from tests.support.modelarts.install import PROJECT, REGION
from tests.support.modelarts.job import Job
from tests.support.modelarts.rules import Refusal
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.slow  # the SDK's import, MinIO's start and the waits for a listing


@pytest.fixture(autouse=True)
def queue_is_held(cloud):
    cloud.queue_held = True


def new_api(patience=1.0, settings=None, **options):
    return Api(connect(options, settings or StorageSettings()), patience)


def only_status():
    (status,) = list_runs()
    return status


@pytest.mark.parametrize(
    ("faults", "sent", "said"),
    [
        (["done+drop"], 1, "no answer came"),
        (["drop"], 2, "no answer came"),
        (["done+html"], 1, "answered with a web page (HTTP 200)"),
        (["html"], 2, "answered with a web page (HTTP 200)"),
        (["redirect"], 2, "a redirect (HTTP 302)"),
        (["done+unavailable"], 1, "Backend unavailable"),
        (["throttle", "throttle", "throttle"], 4, ""),
    ],
)
def test_a_faulty_create_makes_exactly_one_job(cloud, submit, capfd, faults, sent, said):
    cloud.install.unique_names = False
    cloud.faults["create"] = faults
    handle = submit(patience=30 if sent != 2 else 2)
    (job,) = cloud.jobs
    assert (handle.run.submission.handle["id"], cloud.calls["create"]) == (job.id, sent)
    assert handle.status().state == "queued"
    assert said in " ".join(submit.notices)
    assert capfd.readouterr().err == ""


def test_a_job_that_is_listed_late_is_waited_for(cloud, submit):
    vars(cloud.install).update(unique_names=False, hidden_listings=4)
    cloud.faults["create"] = ["done+drop"]
    assert submit().run.submission.handle["id"] == cloud.jobs[0].id
    assert cloud.calls["create"] == 1


def test_a_taken_name_is_never_sent_again(cloud, submit):
    vars(cloud.install).update(unique_names=False, hidden_listings=10_000)
    cloud.faults["create"] = ["done+drop"]
    with pytest.raises(BackendError, match="may exist, so it was not sent again"):
        submit(patience=1)
    (job,) = cloud.jobs
    job.hidden_listings = 0
    assert only_status().state == "queued"
    assert get_run(only_status().id).cancel().state == "cancelled"
    assert job.phase == "Terminated"


def test_a_twin_is_stopped_where_nothing_could_prevent_it(cloud, submit, monkeypatch):
    vars(cloud.install).update(unique_names=False, checks_names=False, hidden_listings=10_000)
    cloud.faults["create"] = ["done+drop"]
    start = Job.start

    def reveal_on_the_second(job):
        for each in cloud.jobs if cloud.jobs[1:] else ():
            each.hidden_listings = 0
        start(job)

    monkeypatch.setattr(Job, "start", reveal_on_the_second)
    handle = submit(patience=2)
    first, second = cloud.jobs
    wait_until(lambda: second.phase == "Terminated")
    assert (handle.run.submission.handle["id"], first.phase) == (first.id, "Pending")


def test_a_login_page_in_place_of_the_api(cloud, submit):
    cloud.faults["search"] = ["html"] * 100
    with pytest.raises(BackendError, match="whether a proxy or a login page is in the way"):
        submit(patience=0.3)
    cloud.faults.clear()
    assert (cloud.jobs, only_status().state) == ([], "failed")


def test_faults_while_following_do_not_end_the_run(cloud, submit):
    handle = submit()
    cloud.faults["show"] = ["throttle", "html", "drop", "unavailable"]
    status = handle.status()
    assert (status.state, cloud.faults["show"]) == ("queued", [])
    assert "Pending (Queuing)" in status.message


def test_endless_throttling_says_so(cloud):
    cloud.faults["flavors"] = ["throttle"] * 100
    with pytest.raises(BackendError, match="throttling this account"):
        new_api(0.3).flavors()


def test_an_expired_key_at_submission_and_later(cloud, submit):
    cloud.accounts.clear()
    done = jobkit("submit", submit.file(), "--backend", "modelarts", code=1)
    assert "have expired: run `jobkit login`" in done.stderr
    assert ACCESS_KEY not in done.stderr and "Traceback" not in done.stderr
    assert (cloud.jobs, only_status().state) == ([], "failed")
    assert "have expired" in only_status().message

    cloud.accounts[ACCESS_KEY] = (SECRET_KEY, None)
    handle = get_run(only_status().id).resume()
    cloud.accounts.clear()
    status = handle.status()
    assert (len(cloud.jobs), status.state) == (1, "queued")
    assert "have expired" in status.message


def test_renewed_keys_are_picked_up(cloud, tmp_path):
    path = tmp_path / "keys.json"
    cloud.accounts = {"new": ("new-secret", "new-token")}
    path.write_text(json.dumps({"access": "old", "secret": "old-secret", "securitytoken": "old-token"}))
    api = new_api(settings=StorageSettings(credentials_file=str(path)))
    with pytest.raises(BackendError, match="401"):
        api.engines()
    path.write_text(json.dumps({"access": "new", "secret": "new-secret", "securitytoken": "new-token"}))
    assert api.engines()


def test_a_wrong_clock_is_not_blamed_on_the_keys(cloud):
    cloud.clock_offset = 1230
    with pytest.raises(BackendError, match=r"clock is 20m\d\ds behind the server's.*keys are not at fault"):
        new_api().flavors()


def test_a_job_that_ends_abnormal(cloud, submit):
    cloud.create_failure = "No node of this flavor could be scheduled"
    handle = submit()
    status = handle.wait(60)
    assert (status.state, status.attempt, len(cloud.jobs)) == ("failed", 0, 1)
    assert "Abnormal (CreateFailed). No node of this flavor could be scheduled." in status.message
    assert "Error No node of this flavor" in handle.platform_log()
    assert "There is no log yet" in handle.platform_log()


def test_a_deleted_job_and_one_that_never_came(cloud, submit):
    handle = submit()
    backend = handle.session.backend("modelarts")
    cloud.jobs.pop().close()
    assert "has been deleted" in handle.status().message
    backend.cancel(handle.run)
    for age, state in ((0, "unknown"), (7200, "ended")):
        unanswered = dataclasses.replace(handle.run.submission, handle={}, created=time.time() - age)
        assert backend.status(dataclasses.replace(handle.run, submissions=[unanswered])).state == state


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"image": "lab/missing:1"}, "Check the image's name and tag in SWR"),
        ({"options": {"engine": "nothing"}}, "See `jobkit engines`"),
        ({"resources": {"flavor": "modelarts.vm.none"}}, "See `jobkit flavors`"),
        ({"native": {"modelarts": {"spec": {"colour": "red"}}}}, "spec.colour is not a field. Compare"),
    ],
)
def test_refusals_say_what_to_do(cloud, submit, keys, advice):
    with pytest.raises(BackendError, match=advice):
        submit(**keys)
    sent = 2 if "native" in keys else 1  # a field that is refused may be the number of restarts
    assert (cloud.calls["create"], cloud.jobs, only_status().state) == (sent, [], "failed")


def test_every_documented_code_has_advice(cloud):
    documented = (
        "2751 2757 2758 2759 2760 2761 2763 2775 2776 2777 2780 2781 2788 2791 2793 2806 2810 2815 2818 2819"
    )
    for code in [*documented.split(), "0201", "0202", "0203"]:
        cloud.faults["engines"] = [Refusal(code, "why")]
        with pytest.raises(BackendError) as caught:
            new_api().engines()
        assert str(caught.value).endswith(f": why. {ADVICE[code]}")
    nested = {"error": {"errorCode": "X.1", "errorMsg": "no", "error_solution": "Ask again."}}
    assert str(refusal("go", 400, json.dumps(nested).encode(), "7", None)).endswith(
        "X.1, request 7): no. Ask again."
    )


def test_the_catalogue_stops_a_job_that_cannot_fit(cloud, submit):
    with pytest.raises(UsageError, match="has 2 cards on a node, and the job asks for 8"):
        submit(resources={"flavor": "modelarts.kat1.2xlarge", "devices": 8})
    with pytest.raises(UsageError, match="allows up to 4 nodes"):
        submit(resources={"nodes": 5})
    assert cloud.calls["create"] == 0
    submit(resources={"flavor": "modelarts.kat1.8xlarge"})
    assert "To use them all: --devices 8" in submit.notices[-1]


def test_both_retry_ranges_and_a_pool_with_everything(cloud, submit, s3_bucket):
    mounts = [{"from": "10.0.0.9:/share", "to": "/mnt/a"}, {"from": f"obs://{s3_bucket}/b", "to": "/mnt/b"}]
    options = {"pool": "pool-1", "priority": 2, "preemptible": True, "workspace": "w1", "mounts": mounts}
    options |= {
        "log_export": f"obs://{s3_bucket}/logs",
        "auto_stop_hours": 5,
        "flavor": "modelarts.pool.visual.xlarge",
    }
    cloud.install.most_retries = 3
    assert submit(options=options, restart={"times": 50}).status().state == "queued"
    assert "restarts a job at most 3 times" in submit.notices[-1]
    with pytest.raises(BackendError, match="must be 1-3"):
        submit(options={"platform_restarts": 50})
    vars(cloud.install).update(most_retries=128, code_limit=(5_000_000_000, 1000))
    submit(options={"platform_restarts": 50})
    submit()
    allowed = [job.body["metadata"]["annotations"]["fault-tolerance/job-retry-num"] for job in cloud.jobs]
    assert allowed == ["3", "50", "128"]


@pytest.mark.parametrize("offset_counts", ["pages", "items"])
@pytest.mark.parametrize("total", [50, 51, 173])
def test_listing_under_either_meaning_of_offset(cloud, offset_counts, total):
    vars(cloud.install).update(offset_counts=offset_counts, count_is_page_length=total % 2)
    names = [f"job-{number}" for number in range(total)]
    bodies = ({"metadata": {"name": name}, "spec": {"resource": {}}} for name in names)
    cloud.jobs = [Job(cloud, body, None, None, 0, "CPU") for body in bodies]
    assert [job["metadata"]["name"] for job in new_api().jobs()] == names[::-1]
    assert [job["metadata"]["name"] for job in new_api().named("job-1")] == ["job-1"]


def test_the_platform_log_is_whole_and_events_are_paged(cloud, submit):
    handle = submit()
    (job,) = cloud.jobs
    assert handle.platform_log().endswith("== worker-0\n\n")
    for number in range(250):
        job.note(f"event {number}")
    job.log_file(0).write_text("the first line\n" + "filler\n" * 100)
    cloud.install.preview_bytes = 70
    log = handle.platform_log()
    assert [line.split()[-1] for line in log.splitlines() if " event " in line] == [
        str(n) for n in range(250)
    ]
    assert "the first line" in log
    cloud.faults["link"] = [Refusal("APIG.0101", "The API does not exist", 404)]
    assert "The first 645 bytes are not available" in handle.platform_log()


def test_the_project_is_looked_up(cloud, monkeypatch):
    monkeypatch.delenv("HUAWEICLOUD_SDK_PROJECT_ID")
    assert new_api(region=REGION).project_id() == PROJECT
    with pytest.raises(BackendError, match="login --project-id"):
        new_api(region="elsewhere-1").flavors()


def test_an_endpoint_that_is_down(cloud):
    with pytest.raises(BackendError, match="cannot be reached"):
        new_api(0.2, endpoint=f"http://127.0.0.1:{free_port()}").flavors()


def test_a_private_ca(minio, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with stand_in(tmp_path / "private", minio, monkeypatch, tls=context):
        with pytest.raises(BackendError, match="For a private CA, set ca_file"):
            new_api().flavors()
        assert new_api(ca_file=str(tmp_path / "ca.pem")).flavors()


def test_with_no_keys_nothing_is_contacted(cloud, minio, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT", cloud.traffic.endpoint)
    for name in minio.env().keys() - {"S3_ENDPOINT"}:
        monkeypatch.delenv(name)
    for command in (["submit", "resnet-lincls", "--backend", "modelarts"], ["flavors"]):
        assert "No keys were found for ModelArts. Run `jobkit login`" in jobkit(*command, code=2).stderr
    assert (cloud.calls["all"], cloud.traffic.connections) == (0, 0)
