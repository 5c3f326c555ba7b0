"""Saves reach the bucket in any order, and a new pod may get only some of them."""

import hashlib
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from jobkit.agent.modelarts.pruning import needless_for_a_new_pod
from jobkit.agent.saves.parts import Content, Form, Member, Part, Report
from jobkit.agent.saves.publisher import Publisher
from jobkit.agent.saves.restore import Restored, Restorer
from jobkit.backends.modelarts.carrying import carried_url, prepare_history
from jobkit.model import records
from jobkit.model.manifest import Manifest, Role, StoredFile, Upload, checkpoint_id
from jobkit.model.resolved_job import ResolvedJob
from jobkit.model.run import RunPaths
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.storage.api import Storage


@pytest.fixture
def context(tmp_path):
    """Node 0 of a run whose bucket is a folder."""
    url, storage = f"file://{tmp_path}/run", Storage()
    submission = SimpleNamespace(first_attempt=1, resume_from=None, mended=[])
    run = SimpleNamespace(id="r1", url=url, paths=RunPaths(url), job=ResolvedJob("toy", ["true"]), created=0)
    run.submission, run.submissions = submission, [submission]
    context = Mock(run=run, node=0, attempt=1, storage=storage, background_storage=storage)
    context.status.leading_save, context.peers.nodes = "", 1
    return context


def save(number, attempt=1, **fields):
    name, own_id = f"step-{number}.pt", checkpoint_id(attempt, number, 0)
    files = [StoredFile(name, f"{own_id}/{name}", 1, hashlib.sha256(b"w").hexdigest())]
    return Manifest(own_id, name, name, "", False, attempt, 0, 9.0, files=files, depth=number, **fields)


def store(context, url, manifest, content=b"w"):
    context.storage.write_bytes(f"{url}/checkpoints/{manifest.id}.json", records.dump(manifest))
    context.storage.write_bytes(f"{url}/checkpoints/{manifest.files[0].key}", content)


def test_latest_is_last_pt_although_a_later_best_pt_was_stored_first(context):
    def part(number, name):
        own_id = checkpoint_id(1, number, 0)
        member = Member(name, f"{own_id}/{name}", Role.WEIGHTS, Content(Form.WHOLE, 9000))
        return Part(own_id, 0, 0, 0.0, members=[member], survived=True, ended=True)

    publisher, last, best = Publisher(context, Restored()), part(1, "last.pt"), part(2, "best.pt")
    publisher.hear(0, Report(parts=[last, best]), 0.0)
    latest = []
    for member in (*best.members, *last.members):
        publisher.hear(0, Report(stored={member.key: Upload(member.path)}), 0.0)
        publisher.plan(0.0, ended=True, completed=True)
        publisher.publish()
        latest.append(CheckpointStore(context.storage, context.run).newest(context.status.leading_save).name)
    assert latest == ["best.pt", "last.pt"]


def test_a_new_pod_empties_no_save_until_it_has_made_one(context):
    inherited = [save(3), save(2), save(1)]  # perhaps only the oldest came with its file
    assert needless_for_a_new_pod(inherited, context.run, 2) == set()
    needless = needless_for_a_new_pod([save(4, attempt=2), *inherited], context.run, 2)
    assert needless == {older.files[0].key for older in inherited[1:]}


@pytest.mark.parametrize("best_content, folder", [(b"w", "/run/carried/"), (b"", "/run/")])
def test_a_resume_downloads_the_whole_run_if_a_named_save_was_emptied(context, best_content, folder):
    run, best, newest = context.run, save(1), save(2, named=[save(1).id])
    context.storage.write_bytes(RunPaths(carried_url(run)).start(1), b"{}")
    for url, content in ((run.url, b"w"), (carried_url(run), best_content)):
        store(context, url, best, content)
        store(context, url, newest)
    assert prepare_history(run, context.storage).endswith(folder)


def test_a_restore_says_which_needed_save_the_platform_did_not_bring(context, tmp_path):
    store(context, context.run.url, save(1), b"")
    store(context, context.run.url, save(2), b"")
    store(context, context.run.url, save(3, named=[save(1).id]))
    context.attempt, context.interruptibly = 2, lambda action: action()
    context.gather = lambda tag, value: {0: value}
    context.platform.shares_bucket.return_value = False
    context.workspace = Mock(folder=tmp_path, control=tmp_path, earlier_versions=lambda place: [])
    restored = Restorer(context, Mock(locate=(tmp_path / "output").joinpath, extras=[])).restore()
    assert [manifest.name for manifest in restored.placed] == ["step-3.pt"]
    (notice,) = (call[0][0] for call in context.notify.call_args_list)
    assert "did not bring checkpoint 'step-1.pt'" in notice
    assert restored.damaged == {save(1).id}
