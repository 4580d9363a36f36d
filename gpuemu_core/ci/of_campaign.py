"""The report of `gpuemu fuzz`: a run of one kernel."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from gpuemu_core.ci.checking import INTERRUPTED, Progress
from gpuemu_core.ci.outputs.delivery import Files
from gpuemu_core.ci.plan import digest, hash_sources, task_for
from gpuemu_core.ci.provenance import finished
from gpuemu_core.ci.summary import summarise
from gpuemu_core.fuzz import driver
from gpuemu_core.model.options import Job
from gpuemu_core.model.results import Result
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.project.settings import Settings


class CampaignReport:
    """Made before the campaign. `flags` are the options that the command line gave."""

    def __init__(
        self, path: Path | None, key: Path | None, job: Job, flags: Mapping[str, Any], settings: Settings
    ) -> None:
        self._files, self._started = Files(path, key), time.monotonic()
        self._job, self._flags, self._settings = job, flags, settings
        self._sources = digest(hash_sources(settings.root, []))

    def written(self, result: Result) -> AbstractContextManager[None]:
        # A time budget settles the number of cases only as it ends.
        flags = {**self._flags, "iterations": result.header.options["iterations"]}
        progress = Progress(
            result.header,
            dict(enumerate(result.cases)),
            coverage=result.coverage,
            stopped=result.stopped,
            seconds=time.monotonic() - self._started,
        )
        entry = summarise(task_for(self._job, flags, self._settings), progress)
        run = finished(
            self._settings.root,
            self._started,
            [entry],
            problems=[INTERRUPTED] * (result.stopped == driver.INTERRUPTED),
            planned=[entry.id],
            identity={"sources": self._sources},
            seed=format_seed(self._job.options.seed),
            command="fuzz",
        )
        return self._files.written(run)
