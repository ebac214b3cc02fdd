import json
import pickle

import pytest
from pytest import approx

import rackfabric
from rackfabric.base import limits
from rackfabric.base.files.toml import dumps
from rackfabric.questions.run import prepare, run_scenario
from rackfabric.questions.scenario.source import read_scenario
from rackfabric.view.detail import Detail

WAIT = {"steps": [{"compute": "1 ms"}]}
SMALLEST = """
[cluster]
topology = "helios"
racks = 2

[[job]]
name = "train"
ranks = "0-71"
start = "0 ms"
steps = [
  { collective = "all-reduce", size = "7.2 GB", algorithm = "ring" },
  { compute = "5 ms" },
  { traffic = "flows.csv" },
]
"""


@pytest.fixture
def smallest(tmp_path):
    folder = tmp_path / "mes études"
    folder.mkdir()
    (folder / "flows.csv").write_text("src,dst,bytes\n0,1,1800000000\n3,3,5\n")
    (folder / "s.toml").write_text(SMALLEST)
    return folder / "s.toml"


def placed(jobs, **cluster):
    return [job.gpus.tolist() for job in prepare(read_scenario({"job": jobs, "cluster": cluster})).placed]


def test_steps_run_in_order_and_paths_are_relative_to_the_file(smallest):
    [job] = rackfabric.run(smallest, cluster={"ideal": True}).jobs
    assert (job.name, job.start_s, job.slowdown) == ("train", 0, 1)
    assert job.end_s == approx(71 / 9 * 1e-3 + 5e-3 + 1e-3)


def test_a_prepared_scenario_needs_its_files_no_more(smallest):
    scenario = read_scenario(smallest).with_cluster({"ideal": True})
    prepare(scenario)
    (smallest.parent / "flows.csv").unlink()
    [job] = prepare(pickle.loads(pickle.dumps(scenario))).simulate_jobs().results
    assert job.steps[2].time_s == approx(1e-3)


TWO_JOBS = {
    "Title": "Two jobs",
    "Cluster": {"Nodes": 2, "ideal": True, "fail": "rack1/gpu9", "scale_out": {"NICs-per-GPU": 1}},
    "job": [
        {"Ranks": "0,72", "Steps": [{"Collective": "send-recv", "Size": "1 GB"}]},
        {"ranks": "1-2", "steps": [{"compute": "1 ms"}]},
    ],
}
SIZE = ("job", 0, "steps", 0, "size")


def test_a_changed_value_leaves_the_original_as_it_was_and_shares_the_other_tables():
    original = read_scenario(TWO_JOBS)
    changed = original.with_value(SIZE, "3 GB").with_value(("cluster", "scale_out.nics_per_gpu"), 2)
    assert [scenario.jobs[0].steps[0].size for scenario in (original, changed)] == [1e9, 3e9]
    assert original.cluster.settings == {"racks": 2, "scale_out.nics_per_gpu": 1}
    assert changed.jobs[1] is original.jobs[1]


def test_a_bad_new_value_is_refused_with_its_place():
    with pytest.raises(rackfabric.InputError, match=r"scenario: job\[0\].steps\[0\].size: .*unit"):
        read_scenario(TWO_JOBS).with_value(SIZE, "3 furlongs").check()


def test_a_value_in_a_table_that_another_replaced_is_refused():
    with pytest.raises(rackfabric.InputError, match="`size` cannot be set"):
        read_scenario(TWO_JOBS).with_value(("job", 0, "steps"), []).with_value(SIZE, "3 GB")


def test_a_changed_scenario_is_written_in_a_form_that_runs_again(tmp_path):
    options = {"scale_out.nics_per_gpu": 2, "fail": "rack1/gpu8", "degrade": "rack0/gpu0=50%"}
    written = read_scenario(TWO_JOBS).with_cluster(options).with_value(SIZE, "3 GB").written()
    assert (written["title"], written["cluster"]["fail"]) == ("Two jobs", ["rack1/gpu9", "rack1/gpu8"])
    (tmp_path / "again.toml").write_text(dumps(json.loads(json.dumps(written))))
    # 3 GB over two NICs of 100 GB/s, at half their rate.
    assert rackfabric.run(tmp_path / "again.toml").jobs[0].time_s == approx(0.03)


def test_a_parsed_model_job_can_be_sent_to_another_process():
    scenario = read_scenario({"job": {"train": {"model": "llama-3.1-70b", "TP": 8}}})
    scenario.check()
    assert pickle.loads(pickle.dumps(scenario)).jobs[0].train.tp == 8


JOB_AND_BENCH = {
    "finding": "As its author says.",
    "plots": "bandwidth",
    "cluster": {"topology": "h100", "ideal": True},
    "job": {"name": "pair", "ranks": 2, "steps": [{"collective": "send-recv", "size": "900 MB"}]},
    "bench": {"collective": "send-recv", "sizes": "450MB,1350MB", "label": "sweep"},
}


def test_jobs_and_benches_share_one_answer_that_survives_pickling():
    result = pickle.loads(pickle.dumps(rackfabric.run(JOB_AND_BENCH)))
    answer = result.answer
    # NVLink carries 450 GB/s.
    assert [row["time_s"] for row in answer.rows] == approx([2e-3, 1e-3, 3e-3])
    assert answer.rows == result.rows
    assert (answer.headline, next(iter(answer.charts))) == ("As its author says.", "bandwidth")
    assert answer.chart("timeline") and result.benches["sweep"].answer.chart("latency")
    assert len(answer.clusters) == 1


def test_a_result_does_not_hold_the_users_function():
    step = {"collective": "broadcast", "size": "450 MB", "algorithm": lambda ranks: [[[0, 1], [0, 0]]]}
    result = rackfabric.run({"job": {"ranks": 2, "steps": [step]}}, cluster=JOB_AND_BENCH["cluster"])
    assert pickle.loads(pickle.dumps(result)).jobs[0].time_s == approx(1e-3)


def test_only_the_charts_that_are_asked_for_are_worked_out():
    charts = run_scenario(
        read_scenario(JOB_AND_BENCH), Detail(named_plots=frozenset(["links"]))
    ).answer.charts
    assert charts["links"] and charts["timeline"] is None and charts["pairs"] is None


def test_benches_on_different_systems_get_the_same_software_unless_it_is_chosen():
    benches = [
        {"collective": "barrier", "label": name, "cluster": {"topology": name}} for name in ("helios", "h100")
    ]
    for cluster, software in (({}, "today"), ({"software": "tuned"}, "tuned")):
        result = rackfabric.run({"bench": benches}, cluster=cluster, all_plots=False)
        assert [sweep[0].software for sweep in result.benches.values()] == [software] * 2


def test_packed_and_scattered_jobs_take_free_working_gpus():
    jobs = [WAIT | {"ranks": 3}, WAIT | {"ranks": "0-1"}, WAIT | {"ranks": 4, "placement": "scattered"}]
    assert placed(jobs, racks=2, fail=["rack0/gpu3"]) == [[2, 4, 5], [0, 1], [6, 7, 72, 73]]


def test_random_placement_follows_the_seed():
    jobs = [WAIT | {"ranks": 8, "placement": "random"}]
    assert placed(jobs, seed=1) == placed(jobs, seed=1) != placed(jobs, seed=2)


def test_a_job_stays_in_its_vpod():
    vpods = {"a": "0-35", "b": "36-71"}
    assert placed([WAIT | {"vpod": "b"}, WAIT | {"vpod": "a", "ranks": 2}], vpods=vpods) == [
        list(range(36, 72)),
        [0, 1],
    ]
    with pytest.raises(rackfabric.InputError, match="GPU 36 is outside vPod 'a'"):
        placed([WAIT | {"ranks": "30-40"}], vpods=vpods)


def test_uneven_racks_wait_for_the_nics_of_the_smaller():
    # Each of the 68 sends 72 pieces of 10 MB over its 300 GB/s.
    job = {"steps": [{"collective": "all-to-all", "size": "1.4 GB", "algorithm": "direct"}]}
    [result] = rackfabric.run(
        {"job": [job], "cluster": {"rack": {"populated": [72, 68]}, "ideal": True}}
    ).jobs
    assert (result.ranks, result.end_s) == (140, approx(2.4e-3))


@pytest.mark.parametrize(
    ("step", "time_s"),
    [
        ({"pattern": "incast", "size": "1.8 GB", "target": 3}, 71e-3),
        ({"pattern": "permutation", "size": "1.8 GB"}, 1e-3),
        # 1,000 tokens x 9,000 values x 2 bytes go to each of 71 GPUs, unless all 4 picks miss its 2 experts.
        (
            {"pattern": "moe-combine", "tokens": 1000, "hidden": 9000, "experts": 144, "top_k": 4},
            71 * 18e6 * (1 - 140 * 139 / (144 * 143)) / 1.8e12,
        ),
        # So skewed that every token picks the hottest expert, whose GPU hears all 71 others in full.
        (
            {"pattern": "moe-dispatch", "tokens": 1000, "hidden": 9000, "experts": 72, "top_k": 2, "skew": 5},
            71 * 18e6 / 1.8e12,
        ),
    ],
)
def test_generated_traffic(step, time_s):
    assert rackfabric.run({"job": [{"steps": [step]}]}, cluster={"ideal": True}).jobs[0].end_s == approx(
        time_s
    )


def test_a_ratio_does_not_split_rails_that_fit_one_switch():
    # 16 rails of 8 racks share a switch: 5 in each of 3 planes.
    settings = {"scale_out.design": "rail-only", "scale_out.oversubscription": "2:1"}
    assert rackfabric.describe(rackfabric.load_cluster(racks=8, settings=settings)).scale_out_switches == 15


def test_a_bench_varies_the_cluster_and_keeps_its_faults():
    benches = [
        {"collective": "send-recv", "size": "1.5 GB", "label": "one"},
        {
            "collective": "send-recv",
            "size": "1.5 GB",
            "label": "two",
            "cluster": {"fail": "rack0/switch-tray1"},
        },
    ]
    result = rackfabric.run({"bench": benches, "cluster": {"ideal": True, "fail": ["rack0/switch-tray0"]}})
    assert [results[0].time_s for results in result.benches.values()] == approx([1e-3, 1.25e-3])


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({}, "nothing to run"),
        ({"jobs": [WAIT]}, "Did you mean 'job'"),
        ({"job": [WAIT], "cluster": {"rack": 2}}, "rack"),
        ({"job": [WAIT], "cluster": {"scale_out": {"nics": 2}}}, "unknown key 'nics'"),
        ({"job": [WAIT], "plna": {}}, "Did you mean 'plan'"),
        ({"job": [WAIT], "Job": [WAIT]}, "the same key"),
        ({"job": [WAIT, WAIT | {"ranks": 2, "Ranks": 3}]}, r"job\[1\]: ranks is given twice"),
        ({"job": [WAIT, 3]}, r"job\[1\]: expected a table"),
        ({"job": [WAIT], "training_tokens": "15T"}, "training_tokens is for a study"),
        ({"job": [WAIT], "cluster": {"set": {"racks": 2}}}, "unknown key 'set'"),
        ({"job": [WAIT | {"ranks": "0-3", "placement": "listed"}]}, "unknown placement 'listed'"),
        ({"bench": {"collective": "barrier", "cluster": {"seed": -1}}}, r"bench\[0\].cluster: seed"),
        ({"job": [WAIT], "cluster": 3}, "must be a table"),
        ({"job": [WAIT | {"ranks": "0-72"}]}, r"job\[0\].ranks.*72"),
        ({"job": [WAIT | {"ranks": 73}]}, "73 ranks"),
        ({"job": [WAIT | {"ranks": "0-3", "placement": "packed"}]}, "count"),
        ({"job": [WAIT | {"name": "a"}, WAIT | {"name": "a"}]}, "named 'a' too"),
        ({"job": [WAIT | {"repeat": 10**6, "steps": [{"compute": "1 ms", "repeat": 10**6}]}]}, "limit"),
        ({"job": [WAIT | {"groups": {"g": {"size": 7}}}]}, "does not divide 72"),
        ({"job": [WAIT | {"late": {"99": "1 ms"}}]}, "99"),
        ({"job": [{"steps": [{"compute": "1 ms", "size": "1 GB"}]}]}, r"steps\[0\]: `size` has no meaning"),
        ({"job": [{"steps": [{"compute": "1 ms", "collective": "barrier"}]}]}, "exactly one"),
        ({"job": [{"steps": [{"collective": "all-reduce"}]}]}, "needs `size`"),
        (
            {"job": [{"steps": [{"collective": "gather", "size": 1, "algorithm": "ring"}]}]},
            "not an algorithm for gather",
        ),
        ({"job": [{"steps": [{"compute": "1 ms", "after": "x"}]}]}, "unknown step 'x'"),
        ({"job": [{"steps": [{"traffic": "absent.csv"}]}]}, "absent.csv"),
        ({"job": [WAIT], "fault": [{"fail": "rack0", "at": "2 ms", "repair": "1 ms"}]}, "after it"),
        ({"job": [WAIT], "fault": [{"degrade": "rack0"}]}, "share of its rate"),
        ({"job": [WAIT], "fault": [{"part": "rack0"}]}, 'fail = "NAME"'),
        ({"job": [WAIT], "seed": 1}, r"under \[cluster\]"),
        ({"job": [WAIT], "cluster": {"nics_per_gpu": 2}}, "Did you mean scale_out.nics_per_gpu"),
        ({"job": [{"steps": [{"compute": "1 ms", "needs": "x"}]}]}, "after = "),
        ({"job": [{"steps": [{"collective": "all-to-all-v"}]}]}, "traffic = "),
        (
            {"job": [{"steps": [{"collective": "barrier", "ranks": "0-1", "late": {"3": "1 ms"}}]}]},
            "no part in",
        ),
        ({"bench": {"collective": "barrier"}, "cluster": {"vpods": {"a": "0-35"}}}, "isolated"),
        ({"job": [WAIT], "fault": [{"fail": "rack3"}]}, r"fault\[0\]"),
        ({"job": [WAIT], "cluster": {"racks": 2, "Nodes": 4}}, "racks is given twice"),
        ({"job": [WAIT], "cluster": {"seed": 2, "Seed": 4}}, "seed is given twice"),
        ({"job": [WAIT | {"late": {"0-3": "1 ms", "3": "2 ms"}}]}, "late: rank 3 is given two delays"),
        ({"job": [WAIT | {"start": "1e30 s"}]}, r"job\[0\].start"),
    ],
)
def test_bad_scenarios_say_where_and_what(scenario, message):
    with pytest.raises(rackfabric.InputError, match=message):
        rackfabric.run(scenario)


PAIRS = {"groups": {"g": {"size": 2}}, "steps": [{"collective": "barrier", "group": "g"}]}


@pytest.mark.parametrize(
    ("limit", "count", "scenario"),
    [
        ("MAX_TASKS", 3 * 4, {"job": [WAIT | {"repeat": 4}] * 3}),
        ("MAX_TASKS", 2 * 36, {"job": [PAIRS] * 2, "cluster": {"sharing": "fair"}}),
        ("MAX_DEPENDENCIES", 2 * 36 * 36, {"job": PAIRS | {"repeat": 3}, "cluster": {"sharing": "fair"}}),
        ("MAX_NAMED_RANKS", 72 + 10, {"job": [PAIRS, WAIT | {"late": {"0-9": "1 ms"}}]}),
        ("MAX_NAMED_RANKS", 2 * 8, {"job": WAIT | {"groups": {"g": ["0-7", "0-7"]}}}),
        (
            "MAX_STEP_FLOWS",
            2 * 36,
            {"job": PAIRS | {"steps": [{"pattern": "permutation", "size": 1, "group": "g"}]}},
        ),
        ("MAX_TIMED_FAULTS", 4, {"job": WAIT, "fault": [{"fail": "plane0", "degrade": "plane1=0.5"}] * 2}),
        ("MAX_FAULT_NAMES", 2, {"job": WAIT, "cluster": {"fail": "plane0", "degrade": "plane1=0.5"}}),
    ],
)
def test_limits_hold_for_the_whole_scenario_before_it_runs(monkeypatch, limit, count, scenario):
    monkeypatch.setattr(limits, limit, count)
    prepare(read_scenario(scenario))
    monkeypatch.setattr(limits, limit, count - 1)
    with pytest.raises(rackfabric.InputError, match=f"limit of {count - 1:,}"):
        prepare(read_scenario(scenario))
