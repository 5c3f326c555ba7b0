"""Where the stores are and which keys open them: a profile's settings first, then the usual variables."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field, replace
from typing import Iterable, NamedTuple, Optional

from jobkit.errors import UsageError
from jobkit.storage import aws
from jobkit.storage.aws import Place
from jobkit.storage.keys import NO_KEYS, Keys, read_keys


class _Variables(NamedTuple):
    keys: tuple[str, str, str]
    endpoints: tuple[str, ...]
    regions: tuple[str, ...]


_VARIABLES = {
    "s3": _Variables(
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
        ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
        ("AWS_REGION", "AWS_DEFAULT_REGION"),
    ),
    "obs": _Variables(
        ("HUAWEICLOUD_SDK_AK", "HUAWEICLOUD_SDK_SK", "HUAWEICLOUD_SDK_SECURITY_TOKEN"),
        ("S3_ENDPOINT",),
        ("S3_REGION", "HUAWEICLOUD_SDK_REGION"),
    ),
}
KEY_VARIABLES = {scheme: variables.keys for scheme, variables in _VARIABLES.items()}
SECRET_VARIABLES = KEY_VARIABLES["s3"] + KEY_VARIABLES["obs"]
WITHHELD_KEYS = "JOBKIT_WITHHELD_KEYS"  # in a job, the file with the key variables that its ranks do not get

_ENDPOINT = re.compile(r"(https?)://([\w.-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/*", re.ASCII)
_REGION_IN_HOST = re.compile(r"(?:obs|s3)[.-]([a-z]{2}(?:-[a-z]+)+(?:-\d+)?)\.")
_AWS_HOST = re.compile(r"(s3(?:-fips)?(?:\.dualstack)?)(?:[.-][a-z0-9-]+)?(\.amazonaws\.com(?:\.cn)?)")
_LONGEST_VARIABLE = 4096  # ModelArts takes no longer value


@dataclass(frozen=True)
class Access:
    """Everything that a driver needs to reach one scheme's store."""

    keys: Keys
    secure: bool
    host: str
    port: int
    region: str
    addressing: str
    ca_file: Optional[str]
    ca_pem: Optional[str]

    @property
    def authority(self) -> str:
        return self.host if self.port == (443 if self.secure else 80) else f"{self.host}:{self.port}"

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.authority}"

    def is_virtual(self, bucket: str) -> bool:
        """Say whether the bucket goes in the host name, which OBS requires and most private stores cannot do."""
        if self.addressing != "auto":
            return self.addressing == "virtual"
        if aws.is_aws(self.host):
            return "." not in bucket  # a dot would not match the wildcard certificate
        return self.host.startswith("obs.") or self.host.endswith((".myhuaweicloud.com", ".myhuaweicloud.eu"))

    def in_region(self, region: str) -> Access:
        """Return the access to a bucket in another region, for which AWS also has another host."""
        match = _AWS_HOST.fullmatch(self.host)
        return replace(self, region=region, host=f"{match[1]}.{region}{match[2]}" if match else self.host)


@dataclass(frozen=True)
class StorageSettings:
    """A profile's `storage` section. Whatever it leaves out is taken from the environment."""

    driver: str = "auto"
    endpoint: Optional[str] = None
    region: Optional[str] = None
    access_key: Optional[str] = field(default=None, repr=False)
    secret_key: Optional[str] = field(default=None, repr=False)
    session_token: Optional[str] = field(default=None, repr=False)
    credentials_file: Optional[str] = None  # read again when the store says that the keys have expired
    ca_file: Optional[str] = None
    addressing: str = "auto"  # or "path", or "virtual"
    aws_profile: Optional[str] = None
    instance_metadata: bool = False

    def chosen_driver(self) -> str:
        """Return the name of the driver that the user chose, or "auto"."""
        return _chosen(self.driver, "JOBKIT_STORAGE_DRIVER")

    def access(self, scheme: str) -> Access:
        """Find the keys and endpoint for "s3" or "obs". Missing ones are a UsageError."""
        access = self.locate(scheme)
        if access.keys == NO_KEYS:
            raise UsageError(no_keys_message(scheme))
        return access

    def locate(self, scheme: str) -> Access:
        """Find the endpoint for "s3" or "obs", and its keys if there are any."""
        keys, place = self._own_keys(scheme), self._own_place(scheme)
        if keys is None:
            keys, place = self._borrow(scheme, place)
        region = place.region
        if not (place.endpoint or region or scheme == "s3"):
            missing = "No endpoint is set for obs://. Set S3_ENDPOINT, or the profile's endpoint or region."
            raise UsageError(no_keys_message(scheme) if keys == NO_KEYS else missing)
        secure, host, port = _split_endpoint(place.endpoint or _public_endpoint(scheme, region))
        named = _REGION_IN_HOST.match(host)
        addressing = _chosen(self.addressing, "JOBKIT_STORAGE_ADDRESSING")
        addressing = place.addressing or "auto" if addressing == "auto" else addressing
        if addressing not in ("auto", "path", "virtual"):
            raise UsageError(f"Storage addressing is 'auto', 'path' or 'virtual', not '{addressing}'.")
        region = region or (named.group(1) if named else "us-east-1")
        return Access(keys, secure, host, port, region, addressing, *self._find_ca(place.ca_file))

    def environment(self, schemes: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
        """Return the plain and the secret variables with which another machine reaches the same stores.

        They outrank whatever else that machine has: its own AWS files, and variables inherited from here.
        """
        plain: dict[str, str] = {}
        secret: dict[str, str] = {}
        for scheme in sorted(set(schemes) & set(_VARIABLES)):
            access, variables = self.locate(scheme), _VARIABLES[scheme]
            keys = (access.keys.access_key, access.keys.secret_key, access.keys.session_token)
            secret.update((name, value) for name, value in zip(variables.keys, keys) if value)
            plain[variables.endpoints[0]] = access.endpoint
            plain[variables.regions[0]] = access.region
            if scheme == "s3":
                plain[aws.IGNORE_ENDPOINTS] = "false"
                if not aws.is_aws(access.host):  # some tools know only this one, which is for every service
                    plain["AWS_ENDPOINT_URL"] = access.endpoint
            optional = {
                "JOBKIT_STORAGE_DRIVER": self.chosen_driver(),
                "JOBKIT_STORAGE_ADDRESSING": access.addressing,
                "JOBKIT_CREDENTIALS_FILE": self._keys_file(),
                "JOBKIT_CREDENTIALS_SECTION": self._keys_file() and self._keys_section(),
                **_ca_variables(access),
            }
            plain.update((name, value) for name, value in optional.items() if value and value != "auto")
            overruled = {variables.keys[-1], "JOBKIT_CREDENTIALS_FILE"} - {*plain, *secret}
            plain.update((name, "") for name in overruled if variable(name))
        return plain, secret

    def _own_keys(self, scheme: str) -> Keys | None:
        if self.access_key or self.secret_key:
            if not (self.access_key and self.secret_key):
                raise UsageError(
                    "The profile needs both access_key and secret_key, and has only one. Run `jobkit login`."
                )
            return Keys(self.access_key, self.secret_key, self.session_token or "")
        path = self._keys_file()
        keys = None if self.aws_profile else keys_in_variables(scheme)
        # A job inherits the variable on machines that may not have the file.
        if path and (self.credentials_file or not keys or os.path.exists(path)):
            return read_keys(path, self._keys_section() or "default")
        asks_aws = self.aws_profile or (scheme == "s3" and (self.instance_metadata or aws.may_hold_keys()))
        return keys or (aws.find_keys(self.aws_profile, self.instance_metadata) if asks_aws else None)

    def _own_place(self, scheme: str) -> Place:
        """Return what the profile, the scheme's variables and AWS's configuration say, in that order."""
        variables = _VARIABLES[scheme]
        region, endpoint = self.region or variable(*variables.regions), variable(*variables.endpoints)
        if scheme == "s3" and not self.endpoint:
            found = aws.find_place(self.aws_profile, region, endpoint)
            return found._replace(region=region or found.region)
        # With a file of keys, aws_profile is a section of that file, of which AWS need not have heard.
        keys_from_aws = not (self.access_key or self._keys_file()) and (
            self.aws_profile or (scheme == "s3" and not keys_in_variables(scheme) and aws.may_hold_keys())
        )
        found = aws.find_place(self.aws_profile, region, None) if keys_from_aws else Place()
        return Place(self.endpoint or endpoint or _private_endpoint(found), region or found.region)

    def _borrow(self, scheme: str, place: Place) -> tuple[Keys, Place]:
        """Serve a scheme that has no keys with those of the other, but only at an endpoint that the user named.

        Scripts from ModelArts write s3:// for OBS, and S3 tools are pointed at OBS with AWS variables.
        """
        other_scheme = "obs" if scheme == "s3" else "s3"
        keys = keys_in_variables(other_scheme)
        if _private_endpoint(place):
            region = place.region or variable(*_VARIABLES[other_scheme].regions)
            return keys or NO_KEYS, place._replace(region=region)
        other = self._own_place(other_scheme) if keys or scheme == "s3" else Place()
        if _private_endpoint(other):
            return keys or NO_KEYS, other._replace(region=place.region or other.region)
        return NO_KEYS, place

    def _keys_section(self) -> str | None:
        return self.aws_profile or (None if self.credentials_file else variable("JOBKIT_CREDENTIALS_SECTION"))

    def _keys_file(self) -> str | None:
        path = None if self.access_key else self.credentials_file or variable("JOBKIT_CREDENTIALS_FILE")
        return path and os.path.abspath(os.path.expanduser(path))

    def _find_ca(self, in_aws_config: str | None) -> tuple[str | None, str | None]:
        carried = None if self.ca_file else variable("JOBKIT_CA_CERTIFICATES")
        if carried:
            return None, "".join(map(_pem, carried.split(",")))
        path = self.ca_file or variable("JOBKIT_CA_FILE", "AWS_CA_BUNDLE") or in_aws_config
        if not path:
            return None, None
        path = os.path.abspath(os.path.expanduser(path))
        if not os.path.isfile(path):
            raise UsageError(f"The CA file {path} does not exist. Check ca_file or JOBKIT_CA_FILE.")
        return path, None


def variable(*names: str) -> str | None:
    """Return the value of the first of these variables that is not blank."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _chosen(value: str | None, name: str) -> str:
    return value if value and value != "auto" else variable(name) or "auto"


def keys_in_variables(scheme: str) -> Keys | None:
    """Return the keys for "s3" or "obs" that the environment holds, if it holds any."""
    names = _VARIABLES[scheme].keys
    access_key, secret_key, token = map(variable, names)
    if not (access_key or secret_key):
        access_key, secret_key, token = map(_withheld_keys().get, names)
    if access_key and secret_key:
        return Keys(access_key, secret_key, token or "")
    if access_key or secret_key:
        raise UsageError(f"Only one of {names[0]} and {names[1]} is set. Set both.")
    return None


def _withheld_keys() -> dict[str, str]:
    path = variable(WITHHELD_KEYS)
    if not (path and os.path.exists(path)):  # a job that a rank has submitted may outlive the file
        return {}
    with open(path, encoding="utf-8") as file:
        return dict(json.load(file))


def no_keys_message(scheme: str) -> str:
    """Say that there are no keys for "s3" or "obs", and how to give some."""
    access_name, secret_name, _ = _VARIABLES[scheme].keys
    return f"No keys were found for {scheme}://. Run `jobkit login`, or set {access_name} and {secret_name}."


def _private_endpoint(place: Place) -> str | None:
    return place.endpoint if place.endpoint and not aws.is_aws(place.endpoint) else None


def _public_endpoint(scheme: str, region: str | None) -> str:
    if scheme == "s3":
        return aws.public_endpoint(region or "us-east-1")
    return f"https://obs.{region}.myhuaweicloud.com"


def _split_endpoint(endpoint: str) -> tuple[bool, str, int]:
    if "://" not in endpoint:  # as ModelArts sets S3_ENDPOINT
        endpoint = ("http://" if os.environ.get("S3_USE_HTTPS") == "0" else "https://") + endpoint
    match = _ENDPOINT.fullmatch(endpoint.lower())
    if not match or int(match.group(3) or 0) > 65535:
        shown = re.sub("//.*@", "//", endpoint)
        raise UsageError(f"'{shown}' is not a storage endpoint. Write https://HOST or https://HOST:PORT.")
    secure = match.group(1) == "https"
    return secure, match.group(2), int(match.group(3) or (443 if secure else 80))


def _ca_variables(access: Access) -> dict[str, str | None]:
    """Pass on the certificates themselves if they fit in a variable, since a node has none of our files."""
    text = access.ca_pem or ""
    if access.ca_file:
        with open(access.ca_file, encoding="ascii", errors="ignore") as file:
            text = file.read()
    bodies = re.findall("-----BEGIN CERTIFICATE-----([^-]+)", text)
    carried = ",".join("".join(body.split()) for body in bodies)
    if 0 < len(carried) <= _LONGEST_VARIABLE:
        return {"JOBKIT_CA_CERTIFICATES": carried}
    return {"JOBKIT_CA_FILE": access.ca_file}


def _pem(body: str) -> str:
    lines = [body[start : start + 64] for start in range(0, len(body), 64)]
    return "\n".join(["-----BEGIN CERTIFICATE-----", *lines, "-----END CERTIFICATE-----\n"])
