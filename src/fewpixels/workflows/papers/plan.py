"""A reproduction as a list of jobs, each of which resumes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import torch

from fewpixels.core.errors import InputError
from fewpixels.core.progress import Bars
from fewpixels.workflows.papers.cost import Estimate, TimedNetwork
from fewpixels.workflows.papers.folder import Results, StudyFolder


@dataclass(frozen=True)
class Job:
    """One training, attack or measurement."""

    name: str
    """Such as "resnet50/attack/fsaa". `Plan.only` chooses jobs by it."""
    output: Path
    """A file that exists once the job is finished."""
    passes: Mapping[TimedNetwork, int]
    """The most that it spends on each network."""
    run: Callable[[], object]
    """Does whatever is left of the job."""


@dataclass(frozen=True)
class Plan:
    """The jobs that reproduce a paper, from `fp.plan_saif` or `fp.plan_fsaa`. Only `run` writes anything."""

    folder: StudyFolder
    """Where models, runs, tables and pictures go. `folder.path` is its path."""
    settings: Mapping[str, Any]
    """What the results depend on, as reproduction.json records it."""
    jobs: list[Job]
    """In the order in which they run."""
    results: Callable[[], Results]
    """Makes the paper's tables and pictures from what the folder holds."""
    device: torch.device
    """Where the jobs run."""
    progress: bool
    """Whether `run` shows the estimate and its progress on standard error."""

    def only(self, *patterns: str) -> Self:
        """Choose some of the jobs. A chosen job still trains any model that it needs.

        Args:
            *patterns: Names of jobs, in which * stands for anything, such as "resnet50/*".
                Each must match at least one job.

        Returns:
            A new plan for the same folder, with the jobs that match any pattern.
        """
        for pattern in patterns:
            if not any(fnmatchcase(job.name, pattern) for job in self.jobs):
                raise InputError(f"No job matches {pattern!r}. --estimate lists their names.")
        jobs = [job for job in self.jobs if any(fnmatchcase(job.name, pattern) for pattern in patterns)]
        return replace(self, jobs=jobs)

    def estimate(self) -> Estimate:
        """Estimate the time of the unfinished jobs, from a few timed passes of each network.

        Returns:
            The seconds for each job. Its `text()` gives the total in words.
        """
        unfinished = [job for job in self.jobs if not job.output.exists()]
        networks = {network for job in unfinished for network in job.passes}
        per_pass = {network: network.seconds_per_pass(self.device) for network in networks}
        seconds = {
            job.name: sum(per_pass[network] * passes for network, passes in job.passes.items())
            for job in unfinished
        }
        return Estimate(seconds, len(self.jobs) - len(unfinished), self.device)

    def run(self) -> Path:
        """Do the jobs, and write the tables and pictures of all that the folder holds. Repeat it to resume.

        Returns:
            The path of tables.md, which has every table.

        Raises:
            InputError: If the folder holds other files, or a reproduction with other settings.
        """
        self.folder.claim(self.settings)
        bars = Bars(self.progress)
        if self.progress:
            bars.say(self.estimate().text())
        try:
            for number, job in enumerate(self.jobs, 1):
                bars.say(f"Job {number} of {len(self.jobs)}: {job.name}")
                job.run()
        except BaseException:
            # A long study that fails or is stopped still shows what it has. Its own error matters more.
            with suppress(InputError, OSError):
                self.folder.write(self.results())
            raise
        return self.folder.write(self.results())
