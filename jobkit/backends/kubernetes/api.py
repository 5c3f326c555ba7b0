"""One namespace of a cluster, through the official client.

Objects travel as plain JSON. The client's typed models would drop a `native` field that they do not know,
and take seconds to import.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jobkit.backends.base import with_retries
from jobkit.errors import BackendError, UsageError, did_you_mean

Object = dict[str, Any]

_GROUPS = {"Job": "apis/batch/v1", "PodGroup": "apis/scheduling.volcano.sh/v1beta1"}
_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUTS = (10, 60)  # to connect, to read
_RETRY_PAUSES = (0.5, 2.0, 5.0)
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
_HINTS = {
    401: "Log in to the cluster again.",
    403: "Check your role in this namespace, and its quota.",
}


class RefusedError(BackendError):
    """The API server answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Namespace:
    """Reads and changes the objects of one namespace."""

    def __init__(self, client: Any, context: str | None, name: str) -> None:
        self.context = context
        self.name = name
        self.server: str = client.configuration.host
        self._client = client

    def get(self, kind: str, name: str) -> Object | None:
        """Return an object, or None if there is none of this name."""
        with _ignoring(404):
            return self._read(kind, name)
        return None

    def find(self, kind: str, **query: str) -> list[Object]:
        """List the objects of a kind that match the selectors in `query`."""
        items: list[Object] = self._read(kind, query=query)["items"]
        return items

    def serves(self, kind: str) -> bool:
        """Whether the cluster knows this kind of object. Every user may ask that."""
        with _ignoring(404):
            self._call("GET", kind, path=f"/{_GROUPS[kind]}")
            return True
        return False

    def create(self, item: Object) -> None:
        """Create an object. Names are unique, so "already exists" only answers a request that we repeated."""
        with _ignoring(409):
            self._call("POST", item["kind"], body=item, query={"fieldValidation": "Strict"})

    def patch(self, kind: str, name: str, changes: Object) -> None:
        """Merge changes into an object."""
        self._call("PATCH", kind, name, body=changes)

    def delete(self, kind: str, name: str) -> None:
        """Delete an object with all that it owns. By default, a Job would orphan its Pods."""
        with _ignoring(404):
            self._call("DELETE", kind, name, query={"propagationPolicy": "Background"})

    def pod_log(self, pod: str, container: str, lines: int) -> str:
        """Return the last lines of a container's log."""
        query = {"container": container, "tailLines": str(lines)}
        return self._call("GET", "Pod", f"{pod}/log", query=query, retry=False).decode(errors="replace")

    def _read(self, kind: str, name: str = "", query: Mapping[str, str] | None = None) -> Object:
        try:
            return dict(json.loads(self._call("GET", kind, name, query=query)))
        except (ValueError, TypeError):
            raise BackendError(
                f"{self.server} does not answer like a Kubernetes API server. "
                "Check the server in your kubeconfig."
            ) from None

    def _call(
        self,
        method: str,
        kind: str,
        name: str = "",
        body: Object | None = None,
        query: Mapping[str, str] | None = None,
        retry: bool = True,
        path: str = "",
    ) -> bytes:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        path = path or f"/{_GROUPS.get(kind, 'api/v1')}/namespaces/{self.name}/{kind.lower()}s/{name}"
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self._client.param_serialize(
            method,
            path.rstrip("/"),
            query_params=list((query or {}).items()),
            header_params={"Content-Type": content},
            body=body,
            auth_settings=["BearerToken"],
        )

        def send() -> bytes:
            try:
                response = self._client.call_api(*request, _request_timeout=_TIMEOUTS)
                data: bytes = response.read()
            except (HTTPError, ApiException, OSError) as error:
                # The cause is without the address of a connection object, which urllib3 puts first.
                reason = " ".join(str(error.__cause__ or error).split())
                raise BackendError(f"Cannot reach Kubernetes at {self.server}: {reason}") from None
            if response.status >= 300:
                raise self._refusal(response.status, data, kind)
            return data

        # A reader is polled anyway, and should not keep a laptop that is off the network waiting.
        pauses = _RETRY_PAUSES[:1] if method == "GET" else _RETRY_PAUSES
        return with_retries(send, pauses if retry else (), _is_transient)

    def _refusal(self, status: int, data: bytes, kind: str) -> RefusedError:
        text = data.decode(errors="replace").strip()[:500]
        with suppress(ValueError, KeyError, TypeError):
            text = json.loads(data)["message"]
        hint = "Is Volcano installed?" if (status, kind) == (404, "PodGroup") else _HINTS.get(status, "")
        where = f"Kubernetes at {self.server}, namespace {self.name}"
        return RefusedError(
            f"{where}, answered {status} for a {kind}: {text.rstrip('.')}. {hint}".strip(), status
        )


@contextmanager
def connect(context: str | None, namespace: str | None, server: str | None = None) -> Iterator[Namespace]:
    """Open a namespace. A context that leads to `server` is preferred: names differ between machines."""
    from kubernetes import client, config

    paths = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    settings = client.Configuration()
    try:
        if _inside_cluster(paths):
            config.load_incluster_config(settings)
            context, usual = None, _ACCOUNT_NAMESPACE.read_text().strip()
        else:
            context, usual = _choose_context(paths, context, server)
            config.load_kube_config(paths, context, settings)
    except UsageError:
        raise
    except Exception as error:  # the loader passes on whatever a damaged file or a login plugin raises
        # Not a YAML error's own text, which quotes the file, perhaps at a token.
        reason = str(error) if isinstance(error, config.ConfigException | OSError) else type(error).__name__
        raise UsageError(
            f"Cannot use the kubeconfig {paths}: {reason.rstrip('.')}. Set KUBECONFIG so that kubectl works."
        ) from None
    settings.retries = False
    with client.ApiClient(settings) as api:
        yield Namespace(api, context, namespace or usual)


@contextmanager
def _ignoring(status: int) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.status != status:
            raise


def _inside_cluster(paths: str) -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and not (
        os.environ.get("KUBECONFIG") or os.path.exists(paths)
    )


def _choose_context(paths: str, wanted: str | None, server: str | None) -> tuple[str, str]:
    """A context's name and its namespace."""
    from kubernetes.config import ConfigException
    from kubernetes.config.kube_config import KubeConfigMerger

    merged = KubeConfigMerger(paths).config
    if merged is None:
        raise ConfigException("there is no such file")
    contexts = {node.value["name"]: node.value["context"] for node in merged.value["contexts"]}
    servers = {
        node.value["name"]: node.value["cluster"]["server"].rstrip("/") for node in merged.value["clusters"]
    }
    wanted = wanted or merged.value.get("current-context") or ""
    leading_there = [
        name for name, context in contexts.items() if server and servers.get(context["cluster"]) == server
    ]
    if leading_there and wanted not in leading_there:
        wanted = leading_there[0]
    if wanted not in contexts:
        raise UsageError(
            f"{paths} has no context '{wanted}'.{did_you_mean(wanted, contexts)} "
            f"Set options.kubernetes.context to one of: {', '.join(contexts)}."
        )
    return wanted, contexts[wanted].get("namespace") or "default"


def _is_transient(error: BackendError) -> bool:
    return not isinstance(error, RefusedError) or error.status in _TRANSIENT_STATUSES
