"""The job of a run that is about to sample, and its report. The outermost node makes both, and the others inherit."""

from dataclasses import replace
from typing import NamedTuple

from .. import host
from .._common.memory.plan import adopt, cause_of, do_without, scenario_of
from .._common.run.patch import Run
from .._common.run.plan import current_plan, identity
from .report import Report, no_report, report_on
from .stages import SAMPLING, WholeJob

_KEY = "h3_residency.planned"  # of a run's own options


class Planned(NamedTuple):
    made_for: str
    job: WholeJob | None  # None if the model cannot be read
    report: Report


def planned(run: Run) -> Planned:
    """Call it on entering the scope, as the weights and the reserves that come later change what a plan reads."""
    known: Planned | None = run.model_options.get(_KEY)
    if known is None or known.made_for != identity(run):
        known = run.model_options[_KEY] = Planned(identity(run), *_job_and_report(run))
    return known


def _job_and_report(run: Run) -> tuple[WholeJob | None, Report]:
    conditions = [condition for listed in run.guider.conds.values() for condition in listed]
    try:
        in_parts = host.may_sample_in_parts(run.model, run.guider, run.sampler)
        job = WholeJob(scenario_of(run), run.model, run.model_options, run.latent_shapes[0], conditions)
        job = replace(job.only(SAMPLING), may_be_split=in_parts)
        report = report_on(job)
        if current_plan(run) is None:
            adopt(run, job.scenario, job.budget)
    except Exception as error:  # noqa: BLE001  (other packs can change anything that a plan reads)
        do_without(run, error)
        return None, no_report(f"the model cannot be read ({cause_of(error)})")
    return job, report
