"""`Job` and `simulate` as a Python user meets them. An ideal Helios GPU sends 1.8 TB/s up, 300 GB/s out."""

import json

import networkx as nx
import numpy as np
import pytest
from matplotlib.figure import Figure
from pytest import approx
from scipy import sparse

import rackfabric
from rackfabric import InputError, Job, load_cluster, simulate

MS = 1.8e9  # bytes that a GPU sends within its rack in 1 ms
RACK = load_cluster(ideal=True)
SMALL = load_cluster(racks=2, ideal=True, settings={"rack.gpus": 4, "routing.relay": "needed"})


def ends_ms(job, cluster=RACK, **options):
    return [step.end_s * 1e3 for step in simulate(cluster, [job], **options).jobs[0].steps]


def shifts(group):
    return [np.roll(np.eye(group.ranks), k, axis=1) / group.ranks for k in range(1, group.ranks)]


def test_compute_then_a_ring_then_a_matrix_take_the_sum_of_their_times():
    matrix = np.zeros((72, 72))
    matrix[3, 9] = 2 * MS
    job = rackfabric.Job("mine", ranks="0-71")
    first = job.compute("5 ms")
    job.collective("all-reduce", "7.2 GB", algorithm="ring", after=[first])
    job.traffic(matrix)
    result = rackfabric.simulate(RACK, [job], faults=[])
    # The ring sends 2 x 71/72 of 7.2 GB, which takes 71/9 ms.
    [mine] = result.jobs
    assert [step.time_s * 1e3 for step in mine.steps] == approx([5, 71 / 9, 2])
    assert [step.kind for step in mine.steps] == ["compute", "all-reduce", "traffic"]
    assert (mine.name, mine.ranks, mine.slowdown, mine.end_s * 1e3) == ("mine", 72, 1, approx(7 + 71 / 9))
    assert isinstance(result.plot(), Figure)


def test_a_job_in_python_and_the_same_job_as_tables_give_equal_results():
    job = Job("mine", ranks="0-7", start=0.002, repeat=2, late={3: "1 ms"}, groups={"pairs": {"size": 2}})
    job.compute(0.005, name="forward")
    job.collective("send-recv", MS, group="pairs", after="forward")
    steps = [
        {"compute": "5 ms", "name": "forward"},
        {"collective": "send-recv", "size": "1.8 GB", "group": "pairs", "after": "forward"},
    ]
    table = {"name": "mine", "ranks": "0-7", "start": "2 ms", "repeat": 2, "late": {"3": "1 ms"}}
    table |= {"groups": {"pairs": {"size": 2}}, "steps": steps}
    result = simulate(RACK, job)
    assert result == rackfabric.run({"cluster": {"ideal": True}, "job": [table]})
    # The start at 2 ms, 1 ms for the late rank, and twice 5 + 1 ms.
    assert (result.jobs[0].end_s, result.jobs[0].time_s) == approx((15e-3, 13e-3))


def test_a_step_waits_for_the_one_before_unless_it_names_others():
    job = Job(ranks=2)
    short = job.compute("1 ms")
    long = job.compute("10 ms", after=[], name="long")
    job.compute("2 ms", after=short)
    job.compute("4 ms")
    job.compute("1 ms", after=[short, long])
    job.compute("5 ms", after="long")
    assert ends_ms(job) == approx([1, 10, 3, 7, 11, 15])


def test_a_handle_stands_for_the_last_repeat_of_its_step():
    job = Job(ranks=2)
    thrice = job.compute("2 ms", repeat=3)
    job.compute("1 ms", after=[])
    job.compute("1 ms", after=[thrice])
    assert ends_ms(job) == approx([2, 4, 6, 1, 7])


@pytest.mark.parametrize("seed", range(10))
def test_steps_in_any_graph_end_at_their_longest_path(seed):
    rng, job, handles, graph = np.random.default_rng(seed), Job(ranks="0-23"), [], nx.DiGraph()
    for number in range(12):
        before, ms = np.flatnonzero(rng.random(number) < 0.3).tolist(), int(rng.integers(1, 9))
        after = [handles[n] for n in before]
        if rng.random() < 0.5:
            handles.append(job.compute(ms / 1e3, after=after))
        else:  # Each transfer has two GPUs to itself.
            handles.append(job.collective("send-recv", ms * MS, ranks=[number, 12 + number], after=after))
        graph.add_edges_from(((source, number) for source in ["start", *before]), weight=-ms)
    longest = nx.single_source_bellman_ford_path_length(graph, "start")
    assert ends_ms(job) == approx([-longest[number] for number in range(12)])


@pytest.mark.parametrize("ranks", ["0,5", [0, 5], np.array([0, 5]), range(0, 6, 5)])
def test_a_steps_ranks_count_within_its_job(ranks):
    # Ranks 0 and 5 are GPUs 0 and 4 in the first job, in two racks, and GPUs 0 and 3 in the second.
    for gpus, ms in (([0, 1, 2, 3, 5, 4], 6), ([0, 1, 2, 4, 5, 3], 1)):
        job = Job(ranks=gpus)
        job.collective("send-recv", MS, ranks=ranks)
        assert ends_ms(job, SMALL) == approx([ms])


@pytest.mark.parametrize(
    ("group", "ms"),
    [
        ({"size": 2}, 1),
        ({"size": 2, "stride": 2}, 1),
        ({"size": 2, "stride": 4}, 6),  # Each pair is in two racks: 1.8 GB at 300 GB/s.
        ("twins", 6),
        ([[0, 1], [2, 3]], 1),
        (["0-1", "2,6"], 6),
        (np.array([[0, 1], [0, 2]]), 2),  # GPU 0 is in both pairs.
    ],
)
def test_groups_run_a_step_at_once_and_it_ends_with_the_slowest(group, ms):
    job = Job(groups={"twins": [[0, 4], [1, 5]]})
    job.collective("send-recv", MS, group=group)
    assert ends_ms(job, SMALL) == approx([ms])


def test_a_late_rank_holds_up_only_the_step_that_it_is_late_for():
    job = Job(ranks=2)
    job.collective("send-recv", MS, late={1: 0.003})
    job.collective("send-recv", MS)
    assert ends_ms(job) == approx([4, 5])


def test_a_generated_incast_fills_its_targets_links():
    job = Job(ranks=4)
    job.pattern("incast", size=MS, target=2)
    assert ends_ms(job) == approx([3])


@pytest.mark.parametrize("sharing", ["fair", "paced"])
@pytest.mark.parametrize("group", [None, {"size": 4, "stride": 2}])
def test_an_even_dispatch_over_two_racks_sends_half_of_its_tokens_across(group, sharing):
    # A rank sends 2 copies of 150,000 tokens of 2 kB. Half of the 600 MB leave its rack, at 300 GB/s.
    job = Job()
    job.pattern(
        "moe-dispatch", tokens=150_000, hidden=1000, experts=8, top_k=2, group=group, dispatcher="per-expert"
    )
    assert simulate(SMALL, job, sharing=sharing).jobs[0].time_s == approx(1e-3)


@pytest.mark.parametrize(
    "form",
    [
        np.array,
        np.ndarray.tolist,
        lambda matrix: matrix.astype(np.int64),
        sparse.csr_array,
        sparse.coo_array,
        sparse.csc_matrix,
        sparse.lil_array,
    ],
)
def test_a_matrix_has_a_row_for_each_sender_and_its_diagonal_is_not_sent(form):
    ring = nx.cycle_graph(3, nx.DiGraph)
    nx.set_node_attributes(ring, "gpu", "kind")
    nx.set_edge_attributes(ring, {(0, 1): "100 GB/s", (1, 2): "10 GB/s", (2, 0): "10 GB/s"}, "bandwidth")
    job = Job()
    job.traffic(form(np.array([[0, 1e9, 0], [0, 7e9, 0], [0, 0, 0]])))
    # From 0 to 1 is one hop at 100 GB/s. The other way would take 100 ms.
    [step] = simulate(load_cluster(ring, ideal=True), job).jobs[0].steps
    assert (step.time_s, step.size_bytes) == approx((10e-3, 1e9))


def test_repeated_entries_of_a_sparse_matrix_add_up():
    job = Job(ranks=2)
    job.traffic(sparse.coo_array(([MS, 2 * MS], ([0, 0], [1, 1])), shape=(2, 2)))
    assert ends_ms(job) == approx([3])


@pytest.mark.parametrize("form", [np.array, sparse.coo_array])
def test_a_step_keeps_the_matrix_as_it_was_when_it_was_added(form):
    job, matrix = Job(ranks=2), form(np.array([[0, MS], [0, 0]]))
    job.traffic(matrix)
    matrix *= 3
    job.traffic(matrix)
    assert ends_ms(job) == approx([1, 4])


def test_each_group_sends_the_whole_matrix():
    job = Job(ranks=4)
    job.traffic([[0, MS], [0, 0]], group=[[1, 0], [2, 0], [3, 0]])
    assert ends_ms(job) == approx([3])


@pytest.mark.parametrize("seed", range(10))
def test_a_paced_matrix_in_a_rack_takes_as_long_as_its_fullest_row_or_column(seed):
    rng = np.random.default_rng(seed)
    ranks = int(rng.integers(4, 20))
    matrix_ms = rng.random((ranks, ranks)) * (rng.random((ranks, ranks)) < 0.5) * (1 - np.eye(ranks))
    job = Job(ranks=rng.choice(72, ranks, replace=False))
    job.traffic(sparse.csr_array(matrix_ms * MS))
    fullest_ms = max(matrix_ms.sum(axis=0).max(), matrix_ms.sum(axis=1).max())
    assert ends_ms(job, sharing="paced") == approx([fullest_ms])


def test_an_all_to_all_of_shifts_sends_all_but_each_ranks_own_piece():
    [result] = rackfabric.bench(RACK, "all-to-all", "1 GB", algorithm=shifts)
    assert (result.algorithm, result.time_s) == ("shifts", approx(71 / 72 * 1e9 / 1.8e12))
    assert result.busbw_bytes_per_s == approx(1.8e12)


def test_the_phases_of_ones_own_algorithm_run_one_after_another():
    # Each of the 7 shifts has a pair in two racks, which sends 2.4 GB / 8 at 300 GB/s.
    job = Job()
    job.collective("all-to-all", "2.4 GB", algorithm=shifts)
    assert ends_ms(job, SMALL) == approx([7])


def test_ones_own_algorithm_is_told_the_racks_of_each_group_and_may_yield_sparse_phases():
    told = []

    def there_and_back(group):
        told.append((group.ranks, group.domain.tolist()))
        yield sparse.csr_array([[0, 1], [0, 0]])
        yield np.zeros((2, 2))
        yield [[0, 0], [0.5, 0]]

    job = Job()
    job.collective("all-reduce", MS, algorithm=there_and_back, group=[[0, 1], [6, 2]])
    # The pair in two racks is the slower: 1.5 x 1.8 GB at 300 GB/s.
    assert ends_ms(job, SMALL) == approx([9])
    assert sorted(told) == [(2, [0, 0]), (2, [1, 0])]


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        (None, "algorithm mine: it must return a list of matrices"),
        (np.ones((2, 2)), "algorithm mine: it must return a list of matrices"),
        ([], "no rank sends anything"),
        ([np.eye(2)], "no rank sends anything"),
        ([np.ones((2, 2)), np.ones((3, 3))], "phase 1: the matrix is 3 x 3, and there are 2 ranks"),
        ([-np.ones((2, 2))], "phase 0: the matrix has -1 in row 0, column 0"),
    ],
)
def test_a_mistake_in_ones_own_algorithm_is_named(phases, message):
    def mine(group):
        return phases

    with pytest.raises(InputError, match=message):
        rackfabric.bench(RACK, "all-to-all", "1 GB", algorithm=mine, ranks=2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda job: job.compute("5"), "Job.compute.*unit"),
        (lambda job: job.compute(-1), "Job.compute.*negative"),
        (lambda job: job.compute(True), "Job.compute"),
        (lambda job: job.compute("1 ms", after=[0]), "after takes the handles"),
        (lambda job: job.compute("1 ms", after="frist"), "Did you mean 'first'"),
        (lambda job: job.compute("1 ms", after=Job().compute("1 ms")), "not of this job"),
        (lambda job: job.compute("1 ms", name="first"), "two steps are named 'first'"),
        (lambda job: job.compute("1 ms", then=3), "then must be a function"),
        (lambda job: job.compute("1 ms", repeat=0), "repeat"),
        (lambda job: job.collective("all-reduse", "1 GB"), "Did you mean 'all-reduce'"),
        (lambda job: job.collective("all-reduce"), "needs `size`"),
        (lambda job: job.collective("all-reduce", "1 GB", algorithm="rnig"), "Did you mean 'ring'"),
        (lambda job: job.collective("barrier", ranks=2), "listed, not counted"),
        (lambda job: job.collective("barrier", ranks=[0, 4]), r"steps\[1\].*4"),
        (lambda job: job.collective("barrier", ranks=[0, -1]), r"steps\[1\].*-1"),
        (lambda job: job.collective("barrier", ranks=[1, 1]), r"steps\[1\].*twice"),
        (lambda job: job.collective("barrier", ranks="0-1", group="tp"), "`ranks` or `group`, not both"),
        (lambda job: job.collective("barrier", group="tp"), "group 'tp'"),
        (lambda job: job.collective("barrier", group={"size": 3}), "does not divide 4 ranks"),
        (lambda job: job.collective("barrier", group=["0-2", "3"]), "equally large"),
        (lambda job: job.collective("barrier", ranks="0-1", late={2: "1 ms"}), "rank 2 is late for a step"),
        (lambda job: job.traffic(5), "a file of flows.*or a matrix"),
        (lambda job: job.traffic(np.ones((4, 3))), r"square matrix.*\(4, 3\)"),
        (lambda job: job.traffic(np.ones(4)), "square matrix"),
        (lambda job: job.traffic([[0, 1], [1]]), "not equally long"),
        (lambda job: job.traffic([["0", "1 GB"], ["0", "0"]]), "real numbers"),
        (lambda job: job.traffic([[0, np.nan], [0, 0]]), "nan in row 0, column 1"),
        (lambda job: job.traffic(sparse.csr_array([[0, 0], [np.inf, 0]])), "inf in row 1, column 0"),
        (lambda job: job.traffic(np.eye(4)), "there are no flows"),
        (lambda job: job.traffic(np.ones((3, 3))), "3 x 3, and there are 4 ranks"),
    ],
)
def test_a_bad_step_gives_one_line_that_names_the_mistake(mistake, message):
    job = Job(ranks=4)
    job.compute("1 ms", name="first")
    with pytest.raises(InputError, match=message) as raised:
        mistake(job)
        simulate(RACK, [job])
    assert "\n" not in str(raised.value)


def waiting(*arguments, **settings):
    job = Job(*arguments, **settings)
    job.compute("1 ms")
    return job


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [[]], "one or more `Job`s"),
        (lambda: [[{"steps": [{"compute": "1 ms"}]}]], "use `run`"),
        (lambda: [Job()], "nothing to do"),
        (lambda: [[waiting("a"), waiting("a")]], "another job is named 'a'"),
        (lambda: [waiting(ranks=73)], "asks for 73 ranks"),
        (lambda: [waiting(ranks="0-72")], r"job\[0\].ranks.*72"),
        (lambda: [waiting(late={"0-1": "1 ms", 1: "2 ms"})], "rank 1 is given two delays"),
        (lambda: [Job(workload="llama-3.1-70b")], "must be a Training, a Serving or a Replay"),
        (lambda: [waiting(workload=rackfabric.Training("llama-3.1-70b"))], "either steps or a workload"),
        (lambda: [waiting(), ["rack0/gpu0"]], r"fault\[0\]"),
        (lambda: [waiting(), [{"at": "1 ms"}]], "name a part"),
    ],
)
def test_a_bad_job_or_fault_gives_one_line_that_names_the_mistake(arguments, message):
    with pytest.raises(InputError, match=message) as raised:
        simulate(RACK, *arguments())
    assert "\n" not in str(raised.value)


def test_a_step_that_is_refused_is_not_added():
    job = waiting()
    with pytest.raises(InputError):
        job.compute("soon")
    assert ends_ms(job) == approx([1])


def test_then_adds_steps_while_the_simulation_runs_and_leaves_the_job_as_it_was():
    job, called_ms = Job(ranks=2), []

    def again(now_s):
        called_ms.append(now_s * 1e3)
        if now_s < 6.5e-3:
            job.compute("1 ms")
            job.collective("send-recv", 2 * MS, then=again)

    job.compute("1 ms", then=again)
    assert ends_ms(job) == approx([1, 2, 4, 5, 7])
    assert called_ms == approx([1, 4, 7])
    assert ends_ms(job) == approx([1, 2, 4, 5, 7])


def test_an_added_step_shares_links_with_a_transfer_under_way():
    job = Job(ranks=2)
    job.collective("send-recv", 4 * MS)
    job.compute("1 ms", after=[], then=lambda _: job.collective("send-recv", MS))
    # From 1 ms each has half the rate. The added one ends 2 ms later, and the first then has 2 ms left.
    assert ends_ms(job) == approx([5, 1, 3])


def test_an_added_step_waits_for_those_of_its_handles_that_have_not_ended():
    job = Job(ranks=2)
    past, running = job.compute("1 ms"), job.compute("9 ms")

    def add(_):
        job.compute("1 ms", after=past)
        job.compute("1 ms", after=[past, running])

    job.compute("3 ms", after=[], then=add)
    assert ends_ms(job) == approx([1, 10, 3, 4, 11])


def test_then_is_called_once_when_the_last_group_of_the_last_repeat_ends():
    job, called_s = Job(), []
    job.collective("send-recv", MS, group=[[0, 4], [1, 2]], repeat=2, then=called_s.append)
    simulate(SMALL, job, sharing="fair")
    assert called_s == approx([12e-3])  # twice 1.8 GB at 300 GB/s


def test_then_is_not_called_again_when_the_job_runs_alone_for_its_slowdown():
    job, other, called_s = Job(ranks="0-1"), Job(ranks="0-1"), []
    job.collective("send-recv", MS, then=called_s.append)
    other.collective("send-recv", MS)
    assert simulate(RACK, [job, other]).jobs[0].slowdown == approx(2)
    assert called_s == approx([2e-3])


def test_a_job_that_grows_is_compared_with_itself_alone():
    growing, other = Job(ranks="0-1"), Job(ranks="0-1")
    growing.compute("1 ms", then=lambda _: growing.collective("send-recv", MS))
    other.collective("send-recv", 4 * MS)
    jobs = simulate(RACK, [growing, other]).jobs
    assert [(job.name, job.end_s * 1e3, job.slowdown) for job in jobs] == [
        ("job0", approx(3), approx(3 / 2)),
        ("job1", approx(5), approx(5 / 4)),
    ]


def test_then_may_not_add_to_another_job_or_go_with_a_jobs_repeat():
    first, second, repeated = Job(), waiting(), Job(repeat=2)
    first.compute("1 ms", then=lambda _: second.compute("1 ms"))
    with pytest.raises(InputError, match="added a step to another job"):
        simulate(RACK, [first, second])
    assert ends_ms(second) == approx([1])
    repeated.compute("1 ms", then=print)
    with pytest.raises(InputError, match="`then` does not go with a job's `repeat`"):
        simulate(RACK, repeated)


def test_an_error_in_then_reaches_the_caller_as_it_is():
    job = Job()
    job.compute("1 ms", then=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        simulate(RACK, job)


# The file's own hardware and faults must give way to the Cluster, on which 3 GB cross NICs of 50 GB/s.
SWAP = {
    "cluster": {"topology": "h100", "racks": 3, "fail": ["rack0/gpu0"]},
    "job": [{"ranks": [0, 4], "steps": [{"collective": "send-recv", "size": "3 GB"}]}],
}
NICS = "scale_out.nics_per_gpu"
OWN = load_cluster(
    racks=2,
    ideal=True,
    settings={"rack.gpus": 4, NICS: 2, "routing.relay": "needed"},
    degrade={"rack0/gpu0/nic*": 0.5},
)


def test_run_takes_a_cluster_in_place_of_the_scenarios_own():
    assert rackfabric.run(SWAP, cluster=OWN).jobs[0].time_s == approx(30e-3)
    assert rackfabric.run(SWAP | {"cluster": OWN}).jobs[0].time_s == approx(30e-3)


def test_sweep_varies_the_cluster_that_it_is_given():
    rows = rackfabric.sweep(SWAP | {"vary": {NICS: [1, 2, 3]}}, cluster=OWN, workers=1)
    assert [row["time_s"] for row in rows] == approx([60e-3, 30e-3, 20e-3])


def test_plan_chooses_among_variations_of_the_cluster_that_it_is_given():
    study = SWAP | {"vary": {NICS: [1, 2, 3]}, "plan": {"time": "25 ms", "contenders": 0}}
    chosen = rackfabric.plan(study, cluster=OWN, workers=1).chosen
    assert (chosen[NICS], chosen["time_s"]) == (3, approx(20e-3))


def test_resilience_fails_parts_of_the_cluster_that_it_is_given():
    study = SWAP | {"resilience": {"trials": 2, "part": [{"name": "plane0", "mtbf": "9 h", "repair": "1 h"}]}}
    result = rackfabric.resilience(study, cluster=OWN, workers=1)
    assert result.rows[0]["time_s"] == approx(30e-3)
    assert [single["slowdown"] for single in result.singles] == approx([2])  # one NIC of two is left


def test_write_report_takes_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # Rasterising is slow.
    assert rackfabric.write_report(SWAP, tmp_path, cluster=OWN) == tmp_path / "report.html"
    assert json.loads((tmp_path / "results.json").read_text())["jobs"][0]["time_s"] == approx(30e-3)


def test_a_cluster_that_is_neither_a_cluster_nor_changes_is_refused():
    with pytest.raises(InputError, match="must be a Cluster or a dict of changes"):
        rackfabric.run(SWAP, cluster="helios")
