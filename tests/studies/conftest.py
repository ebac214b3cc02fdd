import pytest
import tomli_w

from rackfabric.studies.cases import Case


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """The folder where a study with no --out keeps its cases."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "rackfabric" / "studies"


@pytest.fixture
def written(tmp_path):
    def write(study, name="study.toml"):
        (tmp_path / name).write_text(tomli_w.dumps(study), encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def ran(monkeypatch):
    """The keys of the cases that this process runs."""
    keys, run = [], Case.run
    monkeypatch.setattr(Case, "run", lambda case: keys.append(case.key) or run(case))
    return keys


@pytest.fixture
def exchange():
    """Two ideal racks of 4 GPUs swap 3 GB a GPU: 30 ms over the NICs, divided by their number."""
    steps = [{"collective": "send-recv", "size": "3 GB", "group": "twins"}]
    return {
        "cluster": {"racks": 2, "ideal": True, "rack.gpus": 4},
        "job": [{"name": "swap", "groups": {"twins": {"size": 2, "stride": 4}}, "steps": steps}],
        "vary": {"scale_out.nics_per_gpu": [1, 2, 3]},
    }
