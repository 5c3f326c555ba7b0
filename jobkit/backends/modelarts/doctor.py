"""What `jobkit doctor` checks in a ModelArts account."""

from __future__ import annotations

import os

from jobkit.backends.base import CHECK_PATIENCE, Check, Outcome
from jobkit.backends.modelarts import catalog
from jobkit.backends.modelarts import request as bodies
from jobkit.backends.modelarts.api import Api
from jobkit.backends.modelarts.connection import connect, region_in
from jobkit.errors import did_you_mean
from jobkit.model.run import Run
from jobkit.storage.settings import StorageSettings
from jobkit.units import count


class AccountChecks:
    """Checks that the API takes the keys, and that it offers the run's region, flavor and image."""

    def __init__(
        self, run: Run, settings: StorageSettings, has_job: bool, clock_offsets: list[float]
    ) -> None:
        self._run, self._settings, self._has_job = run, settings, has_job
        self._clock_offsets = clock_offsets
        self._options = run.job.options[bodies.NAME]
        self._flavors: list[catalog.Flavor] = []

    def in_order(self) -> list[Check]:
        """Return the checks. The later ones use what the first has fetched."""
        return [
            Check("modelarts", self._check_api, needs="keys"),
            Check("region", self._check_region, needs="modelarts"),
            Check("flavor", self._check_flavor, needs="modelarts"),
            Check("image", self._check_image, needs="modelarts"),
        ]

    def _check_api(self) -> Outcome:
        self._api = Api(connect(self._options, self._settings), CHECK_PATIENCE)
        try:
            self._flavors = self._api.flavors()
            self._api.named(self._run.id)  # a lost reply is recovered through the list
        finally:
            if self._api.clock_offset is not None:
                self._clock_offsets.append(self._api.clock_offset)
        return "ok", f"{self._api.connection.endpoint} takes the keys, for project {self._api.project_id()}."

    def _check_region(self) -> Outcome:
        region = self._api.connection.region
        stored = region_in(self._settings.endpoint or os.environ.get("S3_ENDPOINT")) or self._settings.region
        if not (region and stored):
            return "skipped", "The endpoints do not name their regions."
        if region != stored:
            return (
                "failed",
                f"ModelArts is in {region} and OBS in {stored}. A job reads only its own region's buckets. "
                "Use a bucket in ModelArts' region.",
            )
        return "ok", f"ModelArts and OBS are both in {region}."

    def _check_flavor(self) -> Outcome:
        wanted, job = bodies.flavor_of(self._run), self._run.job
        if not wanted and self._options.get("pool"):
            return "skipped", "None is set, as suits a pool of CPUs."
        if not wanted:
            return "warning", "None is set, so each job must set resources.flavor. See `jobkit flavors`."
        flavor = next((one for one in self._flavors if one.id == wanted), catalog.pool_flavor(wanted))
        if flavor is None:
            hint = did_you_mean(wanted, [one.id for one in self._flavors]) or " See `jobkit flavors`."
            return "failed", f"This account has no flavor {wanted}.{hint}"
        warning = catalog.check_fit(flavor, job) if self._has_job else ""
        if warning:
            return "warning", warning
        return "ok", f"{wanted} has {count(flavor.devices, 'card')} on a node."

    def _check_image(self) -> Outcome:
        engine = bodies.engine_of(self._run)
        if not any(engine.values()):
            return "warning", "None is set, so each job must set an image or an engine. See `jobkit engines`."
        if engine.get("install_sys_packages") and not all(engine.values()):
            return "failed", "install_moxing needs an image, and the options engine and engine_version."
        name = engine.get("image_url") or engine.get("engine_id") or engine["engine_version"]
        if bodies.uses_boot_file(self._run):
            known = self._api.engines()
            wanted = engine.get("engine_id") or (engine["engine_name"], engine["engine_version"])
            if not any(wanted in (one.id, (one.name, one.version)) for one in known):
                shown = engine.get("engine_id") or engine["engine_version"]
                hint = did_you_mean(shown, [one.id for one in known]) or " See `jobkit engines`."
                return "failed", f"This account has no engine {shown}.{hint}"
        if catalog.python_in(name) in ("3.5", "3.6"):
            return (
                "failed",
                f"{name} has Python {catalog.python_in(name)}, and jobkit needs 3.7 or newer. "
                "See `jobkit engines`.",
            )
        built_for = catalog.architecture_in(name)
        flavor = next((one for one in self._flavors if one.id == bodies.flavor_of(self._run)), None)
        if flavor and built_for and flavor.architecture not in (None, built_for):
            return (
                "failed",
                f"{name} is for {built_for}, and {flavor.id} is {flavor.architecture}. "
                "Choose an engine and a flavor that match.",
            )
        if engine.get("image_url"):
            if problem := bodies.image_problem(name):
                return "failed", problem
            return "skipped", f"{name} is well formed. Only a submission makes ModelArts look it up."
        return "ok", f"The engine {name} is offered."
