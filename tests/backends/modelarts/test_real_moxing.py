"""A script that was written for the moxing of a platform image, in such an image."""

import pytest

from tests.support.backend_contract import PATIENCE, finish, log_of
from tests.support.modelarts.fixtures import MOXING_IMAGE
from tests.support.waiting import wait_until

SCRIPT = """
import os, sys, time
import moxing as mox
from moxing.file import File, MoxFileNotExistsException
train_url, elsewhere, resume = sys.argv[1], sys.argv[2], sys.argv[3:]
out = os.environ["JOBKIT_CACHE"] + "/out"  # the pod's /cache
os.makedirs(out, exist_ok=True)
try:
    mox.file.stat(train_url + "absent")
except MoxFileNotExistsException:
    mox.file.copy_parallel(train_url, out)
if os.listdir(out):
    mox.file.shift("os", "mox")
    with File(train_url + "net-3.ckpt", "rb") as ours, File(elsewhere + "/note", "rb") as theirs:
        print(ours.read(), theirs.read(), type(theirs).__mro__[1].__module__)
    print(os.path.exists(train_url + "net-3.ckpt"), os.path.exists(elsewhere))
    sys.exit(print("resumed", max(os.listdir(out)), [open(path).read() for path in resume if path]))
mox.file.write(elsewhere + "/note", "kept")
for step in (1, 2, 3):
    with open("%s/net-%d.ckpt" % (out, step), "w") as file:
        file.write("weights %d" % step)
    if step == 1:
        mox.file.copy(out + "/net-1.ckpt", train_url + "net-1.ckpt")
    else:
        mox.file.copy_parallel(src_url=out, dst_url=train_url)
    print("step: %d, loss: 0.5" % (step + 1), flush=True)
time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "route", ["moxing", *(pytest.param(name, marks=pytest.mark.extended) for name in ("keys", "channels"))]
)
def test_checkpoints_that_are_copied_to_the_output_url_are_committed(cloud, submit, s3_bucket, route):
    line = f"python train.py ${{{{output_url}}}} obs://{s3_bucket}/elsewhere ${{{{resume}}}}"
    handle = submit(SCRIPT, run=line, image=MOXING_IMAGE, options={"storage": route})
    wait_until(lambda: "net-3.ckpt" in [save.name for save in handle.checkpoints()], "a commit", PATIENCE)
    if route == "channels":
        cloud.jobs[0].pods[0].sync()
    cloud.jobs[0].replace_pod(0)
    assert finish(handle).resumed_from == "net-3.ckpt"
    assert log_of(handle, attempt=2).endswith(
        "b'weights 3' b'kept' moxing.file\nTrue True\nresumed net-3.ckpt ['weights 3']\n"
    )
