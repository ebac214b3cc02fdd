"""`rackfabric queue`."""

from typing import Annotated

from typer import Argument

from rackfabric.base.errors import InputError
from rackfabric.base.options import PriceOptions
from rackfabric.cli.flags import ScenarioFlags, Topology, scenario_changes
from rackfabric.cli.output import OutputFlags, detail_for, emit
from rackfabric.workloads.queue.options import QueueOptions


def queue(
    trace: Annotated[
        str,
        Argument(
            metavar="TRACE",
            help="sacct's output, a CSV or SWF file of jobs, the mix kalos, or a scenario with a [queue].",
        ),
    ],
    *,
    options: QueueOptions,
    topology: Topology = None,
    cluster: ScenarioFlags,
    priced: PriceOptions,
    output: OutputFlags,
) -> None:
    """Run many tenants' jobs for weeks: waits, slowdowns and cost.

    A plain trace is a CSV with submit_s, gpus and duration_s, and perhaps id, limit_s and segment. A duration
    is the job's time alone and well placed.

    \b
    Examples:
      rackfabric queue kalos --racks 32 --load 80% --segment 64 --plot racks.png
      rackfabric queue sacct.txt -t h100 --nodes 256 --policy easy --traffic none
    """
    from rackfabric.questions.queue import queue_scenario, queue_with_answer, with_queue_options

    changes = scenario_changes(topology, cluster)
    scenario = with_queue_options(
        queue_scenario(trace).marked_as_changed(changes).with_cluster(changes), options
    )
    if scenario.study:
        table = next(iter(scenario.study))
        raise InputError(f"{scenario.origin}: this is a study, with a [{table}] table. Use `rackfabric run`.")
    emit(queue_with_answer(scenario, detail_for(output), priced.get("prices")).answer, output)
