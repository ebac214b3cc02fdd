"""Run a scenario: its jobs, and its benchmarks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Unpack

from rackfabric.base.approximations import in_order
from rackfabric.base.errors import InputError, located
from rackfabric.base.options import PlotOptions, takes_options
from rackfabric.cost.materials import Bill, bill_for, count_parts, token_figures
from rackfabric.cost.prices import Prices, read_prices
from rackfabric.cost.shares import cluster_shares, idle_cost, idle_gpus, idle_in_words
from rackfabric.cost.tables import bill_table, price_notes
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.questions.bench import bench_answer, bench_curves, bench_results
from rackfabric.questions.cluster_summary import where
from rackfabric.questions.curves import Curve, beside_healthy, beside_other_software
from rackfabric.questions.job_results import (
    JobResult,
    RunResult,
    SimulatedJobs,
    simulate_jobs,
    with_healthy_times,
)
from rackfabric.questions.scenario.jobs import build_faults, build_jobs, with_model_read
from rackfabric.questions.scenario.source import (
    ClusterChoice,
    Scenario,
    ScenarioSource,
    read_scenario,
)
from rackfabric.questions.simulate import jobs_answer
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.view.answer import Answer
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer


@dataclass(frozen=True)
class PreparedScenario:
    """A scenario with everything checked and built, and nothing simulated."""

    scenario: Scenario
    planner: Planner
    jobs: list[Job]
    placed: list[PlacedJob]
    faults: list[Fault]

    @property
    def cluster(self) -> Cluster:
        return self.planner.cluster

    def simulate_jobs(self, detailed: bool = False, keeps_going: bool = False) -> SimulatedJobs:
        with located(self.scenario.origin):
            return simulate_jobs(self.planner, self.placed, self.faults, detailed, keeps_going)


@takes_options
def run(
    scenario: ScenarioSource, *, cluster: ClusterChoice | None = None, **options: Unpack[PlotOptions]
) -> RunResult:
    """Run a scenario's jobs and benchmarks.

    Parameters
    ----------
    scenario
        A shipped scenario's name, a TOML file, or the same tables as a dict.
    cluster
        A `Cluster` to run it on, or changes to keys of its `[cluster]`, as `{"racks": 4, "ideal": True}`.
    **options
        `all_plots`.

    Examples
    --------
    >>> job = {"ranks": "0-1", "steps": [{"collective": "send-recv", "size": "1.8 GB"}]}
    >>> round(run({"job": [job]}, cluster={"ideal": True}).jobs[0].end_s, 9)
    0.001
    """
    source = read_scenario(scenario).with_cluster(cluster)
    if source.study:
        raise InputError(
            f"{source.origin}: this is a study, with a [{next(iter(source.study))}] table. "
            "Use sweep, plan or resilience."
        )
    prepared = prepare(source, cluster if isinstance(cluster, Cluster) else None)
    found = _compared_benches(prepared, with_other_software=options["all_plots"] is not False)
    most_gpus = max([prepared.cluster.gpus, *(curve.planner.cluster.gpus for curve in found)])
    result = _result(prepared, found, Detail.for_python(options["all_plots"], most_gpus))
    for curve in found:
        # Each bench plots its own sweep. The charts that need more simulation stay with the whole result.
        result.benches[curve.label] = bench_results(
            [curve], Detail(main_plot=True), each_size_plots=options["all_plots"] is not False
        )
    return result


def run_scenario(scenario: Scenario, detail: Detail) -> RunResult:
    """Run a scenario that is no study, and work out as much of its answer as `detail` asks for."""
    prepared = prepare(scenario)
    return _result(prepared, _compared_benches(prepared), detail)


def prepare(scenario: Scenario, cluster: Cluster | None = None) -> PreparedScenario:
    """Check and build a scenario. `cluster` is that of its `[cluster]`, if it has been built already."""
    scenario.check()
    with located(scenario.origin):
        if scenario.queue:
            raise InputError("this scenario has a [queue]. Use `queue`, `sweep` or `plan`.")
        if scenario.heading.training_tokens:
            raise InputError("training_tokens is for a study. Use sweep or plan, or remove the key.")
        planner, jobs = _planner(scenario, cluster), build_jobs(scenario)
        faults = build_faults(scenario.faults, planner.cluster)
        placed = place_jobs(planner.cluster, jobs, faults, planner.sharing)
    return PreparedScenario(scenario, planner, jobs, placed, faults)


def _planner(scenario: Scenario, cluster: Cluster | None = None) -> Planner:
    options = scenario.cluster.options
    return Planner(cluster or scenario.build_cluster(), options.sharing, options.tolerance)


def run_benches(prepared: PreparedScenario) -> list[Curve]:
    found: list[Curve] = []
    scenario = prepared.scenario
    for number, bench in enumerate(scenario.benches):
        with located(scenario.origin), located(f"bench[{number}]"):
            planner = _planner(scenario.for_bench(bench)) if bench.cluster else prepared.planner
            label = bench.collective if bench.label is None else bench.label
            sizes, options = bench.sizes or bench.size, with_model_read(bench, scenario.files)
            for curve in bench_curves(planner, bench.collective, sizes, bench.algorithm, options, label):
                if any(curve.label == other.label for other in found):
                    raise InputError(
                        f"another bench is labelled {curve.label!r} too. Give each its own `label`."
                    )
                found.append(curve)
    return found


def _compared_benches(prepared: PreparedScenario, with_other_software: bool = True) -> list[Curve]:
    """Return the benches with their healthy times and, if asked, their times with the other software."""
    found = list(map(beside_healthy, run_benches(prepared)))
    return list(map(beside_other_software, found)) if with_other_software else found


def _result(prepared: PreparedScenario, found: Sequence[Curve], detail: Detail) -> RunResult:
    """Run a scenario's jobs, and return one result and one answer for them and for its benches, `found`."""
    scenario, heading = prepared.scenario, prepared.scenario.heading
    # This is what each chart is about. The author's title is the point of the main one alone.
    title = scenario.name if heading.title else f"{scenario.name} on {where(prepared.cluster)}"
    detail, priced = detail.led_by(heading.plots[:1]), _bill(scenario, prepared.cluster)
    if not prepared.jobs:
        jobs, answer = [], bench_answer(found, detail, title)
    else:
        simulated = prepared.simulate_jobs(detail.main_plot or detail.wants("timeline"), keeps_going=True)
        simulated = with_healthy_times(simulated, prepared.jobs, prepared.faults)
        jobs = _with_cost_of_tokens(simulated, *priced) if priced else simulated.results
        answer = jobs_answer(replace(simulated, results=jobs), title, detail)
        if priced and any("tokens_per_s" in job.figures for job in jobs):
            answer = _with_idle_note(answer, simulated, priced[0])
        if found:
            answer = _joined(answer, bench_answer(found, detail, title))
    # Only `--out` needs the inputs. Python's may hold functions, which an answer must not.
    inputs = {"scenario": scenario.written()} if detail.files else {}
    answer = replace(answer, data={"jobs": [], **answer.data}, inputs=inputs)
    if priced:
        answer = _with_bill(answer, priced[0])
    with located(scenario.origin):
        answer = answer.as_authored(heading.finding, heading.plots, heading.title)
    return with_answer(RunResult(jobs, {curve.label: curve.results for curve in found}), answer)


def _joined(jobs: Answer, benches: Answer) -> Answer:
    """Add the benches' answer to the jobs'. Where both have a chart of one name, the jobs' is kept."""
    approximations = in_order([*jobs.data["approximations"], *benches.data["approximations"]])
    return replace(
        jobs,
        finding=[*jobs.finding, *benches.finding],
        headline_sentences=min(len(jobs.finding), jobs.headline_sentences),
        reasons=benches.reasons,
        load_maps=[*jobs.load_maps, *benches.load_maps],
        cost_of_faults=jobs.cost_of_faults or benches.cost_of_faults,
        data={**jobs.data, **benches.data, "approximations": approximations},
        rows=[*jobs.rows, *benches.rows],
        tables=[*jobs.tables, *benches.tables],
        short_tables=[*jobs.main_tables, *benches.main_tables],
        charts={**jobs.charts, **benches.charts, **jobs.charts},
        clusters=[*jobs.clusters, *(other for other in benches.clusters if other not in jobs.clusters)],
        warnings=list(dict.fromkeys([*jobs.warnings, *benches.warnings])),
    )


def _bill(scenario: Scenario, cluster: Cluster) -> tuple[Bill, Prices] | None:
    """Return the cluster's bill, if the scenario names its prices."""
    if scenario.heading.prices is None:
        return None
    with located(scenario.origin):
        prices = read_prices(scenario.heading.prices, scenario.files.base)
        if (parts := count_parts(cluster)) is None:
            raise InputError("an imported graph has no bill of materials. Leave out the prices.")
        return bill_for(parts, prices), prices


def _with_cost_of_tokens(simulated: SimulatedJobs, bill: Bill, prices: Prices) -> list[JobResult]:
    shares = cluster_shares(simulated.tenancies, simulated.planner.cluster.gpus)
    return [
        replace(job, figures={**job.figures, **token_figures(bill, prices, job.figures, share, None)})
        for job, share in zip(simulated.results, shares, strict=True)
    ]


def _with_idle_note(answer: Answer, simulated: SimulatedJobs, bill: Bill) -> Answer:
    gpus = simulated.planner.cluster.gpus
    if not (idle := idle_gpus(simulated.tenancies, gpus)):
        return answer
    note = idle_in_words(idle, gpus, idle_cost(idle, gpus, bill), bill.currency)
    return replace(answer, warnings=[*answer.warnings, note])


def _with_bill(answer: Answer, bill: Bill) -> Answer:
    return replace(
        answer,
        data={**answer.data, "materials": asdict(bill)},
        tables=[*answer.tables, bill_table(bill)],
        warnings=[*answer.warnings, *price_notes(bill.illustrative)],
    )
