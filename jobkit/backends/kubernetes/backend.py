"""The Kubernetes backend: creates a run's objects, and reads what they and their events say about it."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from jobkit.backends.base import (
    Backend,
    BackendStatus,
    Handle,
    Payload,
    Request,
    SchedulerState,
    local_paths,
    merge_native,
    read_options,
    storage_schemes,
    submission_name,
)
from jobkit.backends.kubernetes.api import Namespace, Object, RefusedError, connect
from jobkit.backends.kubernetes.request import (
    CONTAINER,
    KUEUE_LABEL,
    SUBMISSION_LABEL,
    KubernetesOptions,
    build_request,
)
from jobkit.errors import BackendError, UsageError
from jobkit.model import records
from jobkit.model.run import RESTART_EXIT_CODE, Run
from jobkit.runstore.history import History, read_record

_LOG_LINES = 200
_LOGGED_PODS = 16

_PULL_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")


@dataclass(frozen=True)
class FinalReport:
    """What the cluster knew of a submission, kept in the bucket because its objects are removed."""

    message: str
    log: str


class KubernetesBackend(Backend):
    """Submits a run as an Indexed Job. The Job owns every other object, so all of them go when it does."""

    name = "kubernetes"

    @classmethod
    def options_model(cls) -> type[KubernetesOptions]:
        return KubernetesOptions

    def check(self, run: Run) -> None:
        containers = self.render(run)["job"]["spec"]["template"]["spec"]["containers"]
        mounts = [
            mount["mountPath"] for container in containers for mount in container.get("volumeMounts", [])
        ]
        bucket = local_paths(run)[0] if run.url.startswith(("file://", "/")) else None
        if bucket and not any(PurePosixPath(bucket).is_relative_to(mount) for mount in mounts):
            raise UsageError(
                f"Pods cannot see the bucket {bucket}, a folder on this machine. Give --bucket an obs:// or "
                "s3:// URL, or mount the folder at the same path with options.kubernetes.volumes."
            )
        self.settings.environment(storage_schemes(run))  # raises if the nodes cannot be told the way
        with self._connect(run):  # only reads the kubeconfig
            pass

    def render(self, run: Run) -> Request:
        return build_request(run, self._options(run))

    def submit(self, request: Request, payload: Payload) -> Handle:
        name = submission_name(payload.run)
        with self._connect(payload.run) as namespace:
            if "podGroup" in request and not namespace.serves("PodGroup"):
                request = build_request(payload.run, self._options(payload.run), has_volcano=False)
            try:
                self._create(namespace, request, payload)
            except BackendError:
                with suppress(BackendError):
                    namespace.delete("Job", name)
                raise
            return {
                "job": name,
                "namespace": namespace.name,
                "context": namespace.context,
                "server": namespace.server,
            }

    def status(self, run: Run) -> BackendStatus:
        if report := self._final_report(run):
            return BackendStatus(SchedulerState.ENDED, report.message)
        with self._connect(run) as namespace:
            return _status(namespace, run)

    def logs(self, run: Run) -> str:
        if report := self._final_report(run):
            return report.log
        with self._connect(run) as namespace:
            return _log(namespace, run)

    def cancel(self, run: Run) -> None:
        with self._connect(run) as namespace:
            namespace.delete("Job", submission_name(run))

    def clean_up(self, run: Run) -> None:
        if self._final_report(run):
            return
        with self._connect(run) as namespace:
            status = _status(namespace, run)
            if status.state == SchedulerState.UNKNOWN or (
                status.state != SchedulerState.ENDED and not self._is_over(run)
            ):
                return
            report = FinalReport(
                status.message if status.state == SchedulerState.ENDED else "", _log(namespace, run)
            )
            # The record comes first: between the two, another client would lose the reason for a failure.
            self.storage.write_bytes(_final_report_url(run), records.dump(report))
            namespace.delete("Job", submission_name(run))

    def _create(self, namespace: Namespace, request: Request, payload: Payload) -> None:
        """The Job comes first, to own the rest, but suspended: no Pod may hold devices without its files."""
        name = submission_name(payload.run)
        variables = {key: os.fsencode(value) for key, value in self.node_variables(payload).items()}
        files = payload.boot_files()
        contents = {"configMap": {"binaryData": _encoded(files)}, "secret": {"data": _encoded(variables)}}

        namespace.create(merge_native(request["job"], {"spec": {"suspend": True}}))
        job = namespace.get("Job", name)
        if job is None:
            raise BackendError(
                f"Job {name} was deleted as soon as it was made. "
                "Check the cluster's policies with `kubectl get events`."
            )
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"]}
        for key, item in request.items():
            if key != "job":
                additions = {**contents.get(key, {}), "metadata": {"ownerReferences": [owner]}}
                namespace.create(merge_native(item, additions))
        if not request["job"]["spec"].get("suspend"):
            namespace.patch("Job", name, {"spec": {"suspend": False}})

    def _is_over(self, run: Run) -> bool:
        """Whether the bucket records an end. One failed look at the cluster can make a live run seem lost."""
        history = History(self.storage, run)
        return bool(history.final_result() or history.cancel_requested())

    def _final_report(self, run: Run) -> FinalReport | None:
        return read_record(self.storage, FinalReport, _final_report_url(run))

    def _connect(self, run: Run) -> AbstractContextManager[Namespace]:
        """Connect to where the run was sent, whatever the current context is by now."""
        options, handle = self._options(run), run.submission.handle
        return connect(
            handle.get("context", options.context),
            handle.get("namespace", options.namespace),
            handle.get("server"),
        )

    def _options(self, run: Run) -> KubernetesOptions:
        return read_options(KubernetesOptions, self.name, run)


def _status(namespace: Namespace, run: Run) -> BackendStatus:
    job, pods = namespace.get("Job", submission_name(run)), _pods(namespace, run)
    if job is None and not pods and run.submission.handle.get("server") != namespace.server:
        return BackendStatus(SchedulerState.UNKNOWN)  # not sent yet, or sent to another cluster
    return _summarise(namespace, job, pods)


def _log(namespace: Namespace, run: Run) -> str:
    pods = sorted(_pods(namespace, run), key=lambda pod: _phase(pod) != "Failed")
    sections = [f"Job {submission_name(run)}\n{_event_lines(namespace, submission_name(run))}"]
    for pod in pods[:_LOGGED_PODS]:
        name = pod["metadata"]["name"]
        sections.append(f"{_pod_summary(pod)}\n{_event_lines(namespace, name)}")
        with suppress(RefusedError):  # it has not started, or its node is gone
            sections[-1] += namespace.pod_log(name, CONTAINER, _LOG_LINES)
    if pods[_LOGGED_PODS:]:
        sections.append(f"And {len(pods) - _LOGGED_PODS} more Pods.\n")
    return "\n".join(sections)


def _pods(namespace: Namespace, run: Run) -> list[Object]:
    return namespace.find("Pod", labelSelector=f"{SUBMISSION_LABEL}={submission_name(run)}")


def _events(namespace: Namespace, name: str) -> list[Object]:
    try:
        return namespace.find("Event", fieldSelector=f"involvedObject.name={name}")
    except RefusedError:  # not every role may read them
        return []


def _event_lines(namespace: Namespace, name: str) -> str:
    events = sorted(_events(namespace, name), key=_event_time)
    return "".join(
        f"{_event_time(e)} {e.get('type')} {e.get('reason')}: {e.get('message')}\n" for e in events
    )


def _encoded(values: Mapping[str, bytes]) -> dict[str, str]:
    return {key: base64.b64encode(value).decode() for key, value in values.items()}


def _final_report_url(run: Run) -> str:
    return f"{run.url}/kubernetes-{run.submission.number}.json"


def _summarise(namespace: Namespace, job: Object | None, pods: Sequence[Object]) -> BackendStatus:
    running = [pod for pod in pods if _phase(pod) == "Running"]
    ending = _condition(job, "Failed") or _condition(job, "Complete") if job else None
    if job is None or ending or _condition(job, "FailureTarget"):
        if running:
            return BackendStatus(SchedulerState.RUNNING, "Its Pods are stopping.")
        return BackendStatus(
            SchedulerState.ENDED, " ".join(filter(None, [_ending(job), _first_failure(pods)]))
        )
    if job["spec"].get("suspend") and not running:
        queue = job["metadata"].get("labels", {}).get(KUEUE_LABEL)
        why = f"Waiting for Kueue to admit it to queue {queue}." if queue else "The Job is suspended."
        return BackendStatus(SchedulerState.QUEUED, why)
    pending = [pod for pod in pods if _phase(pod) == "Pending"]
    if pending:
        return BackendStatus(SchedulerState.QUEUED, _why_pending(namespace, pending[0]))
    if len(running) + sum(_phase(pod) == "Succeeded" for pod in pods) >= job["spec"]["completions"]:
        return BackendStatus(SchedulerState.RUNNING)
    if running and _first_failure(pods):  # either all are ending, or these wait for a replacement
        return BackendStatus(SchedulerState.RUNNING, _first_failure(pods))
    return BackendStatus(
        SchedulerState.QUEUED, f"Waiting for Pods to be made. {_last_warning(namespace, job)}".strip()
    )


def _event_time(event: Object) -> str:
    return str(event.get("lastTimestamp") or event.get("eventTime") or event["metadata"]["creationTimestamp"])


def _pod_summary(pod: Object) -> str:
    status = pod.get("status", {})
    ended = _container_state(pod).get("terminated")
    parts = [status.get("reason"), status.get("message")]
    if ended:
        last_line = "".join(ended.get("message", "").strip().splitlines()[-1:])
        parts += [f"exit code {ended['exitCode']} ({ended.get('reason', 'Error')})", last_line]
    if "not get valid pod" in (status.get("message") or ""):
        parts.append(
            "Ascend's device plugin takes only Pods that Volcano has placed (options.kubernetes.gang)"
        )
    return ": ".join(filter(None, [f"Pod {pod['metadata']['name']} is {_phase(pod)}", *parts]))


def _ending(job: Object | None) -> str:
    if job is None:
        return "The Job has been deleted."
    failed = _condition(job, "Failed") or _condition(job, "FailureTarget")
    return f"The Job failed ({failed.get('reason')})." if failed else "The Job is complete."


def _first_failure(pods: Sequence[Object]) -> str:
    """Describe the Pod that ended the Job, rather than one that was killed or asked for a restart."""

    def is_consequence(pod: Object) -> bool:
        code = _container_state(pod).get("terminated", {}).get("exitCode", 0)
        return bool(code == RESTART_EXIT_CODE or code > 128)

    failed = [pod for pod in pods if _phase(pod) == "Failed"]
    return _pod_summary(min(failed, key=is_consequence)) if failed else ""


def _why_pending(namespace: Namespace, pod: Object) -> str:
    waiting = _container_state(pod).get("waiting", {})
    unplaced = _condition(pod, "PodScheduled", "False") or {}
    found = waiting if waiting.get("message") else unplaced
    if found.get("message"):
        why = f"{found.get('reason')}: {found['message']}"
    else:
        why = _last_warning(namespace, pod) or waiting.get("reason")
    sentences = [f"Pod {pod['metadata']['name']} is pending", why]
    if waiting.get("reason") in _PULL_REASONS:
        sentences.append("Check 'image' and options.kubernetes.image_pull_secrets.")
    return " ".join(f"{sentence.rstrip('.')}." for sentence in sentences if sentence)


def _last_warning(namespace: Namespace, item: Object) -> str:
    events = _events(namespace, item["metadata"]["name"])
    last = max((event for event in events if event.get("type") == "Warning"), key=_event_time, default=None)
    return f"{last.get('reason')}: {last.get('message')}" if last else ""


def _phase(pod: Object) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _container_state(pod: Object) -> Object:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((status.get("state", {}) for status in statuses if status["name"] == CONTAINER), {})


def _condition(item: Object, kind: str, value: str = "True") -> Object | None:
    conditions = item.get("status", {}).get("conditions", [])
    return next((found for found in conditions if (found["type"], found["status"]) == (kind, value)), None)


BACKEND = KubernetesBackend
