"""`fp.open_run`, and the run that `fp.evaluate` returns."""

from pathlib import Path

from fewpixels.runs.run import StoredRun


class Run(StoredRun):
    """A run folder, finished or not, from `fp.evaluate` or `fp.open_run`. It needs no model and no data.

    Its public members are `path`, `summary`, `timing`, `trust`, `warnings`, `examples` and `certificate`.
    The others serve the report and the commands, and may change.
    """

    def _repr_html_(self) -> str:
        # Only a notebook waits for the page's libraries to load.
        from fewpixels.report.notebook import run_html

        return run_html(self)


def open_run(path: str | Path) -> Run:
    """Open a run folder of this release or of any earlier one.

    Args:
        path: The folder that was given to `fp.evaluate` as `out`.

    Returns:
        The run, with the shards that are finished so far.
    """
    return Run(path)
