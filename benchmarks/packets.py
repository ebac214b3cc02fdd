"""Fit the two figures of a queue's overflow to htsim's runs, and score them on patterns left out of the fit.

python benchmarks/packets.py
"""

from itertools import product
from pathlib import Path

import numpy as np

from rackfabric.calibration.packet_runs import finish_times_s, read_packet_runs
from rackfabric.calibration.predict import predict_options
from rackfabric.engine.planning import packets
from rackfabric.engine.planning.packets import Overflow, PacketEffects

RUNS = Path(__file__).parent / "measured" / "packets" / "runs.csv"
GRID = [Overflow(*pair) for pair in product(np.arange(0.05, 0.505, 0.01), np.arange(0.5, 4.1, 0.25))]


def main() -> None:
    runs, shipped, delay_s = read_packet_runs(RUNS), packets.OVERFLOW, PacketEffects.delay_s
    calls: dict[PacketEffects, tuple[float, float]] = {}

    def recorded(effects: PacketEffects, wire_bytes: float, transfer_s: float) -> float:
        calls[effects] = wire_bytes, transfer_s
        return 0.0

    # A run is one phase, so it is simulated once, and only its delay is worked out for each pair of figures.
    errors = np.empty((len(GRID) + 1, len(runs)))
    for column, run in enumerate(runs):
        calls.clear()
        PacketEffects.delay_s = recorded  # type: ignore[method-assign,assignment]
        fluid_s = finish_times_s(run, predict_options({}))
        for row, packets.OVERFLOW in enumerate([*GRID, shipped]):
            delays_s = [float(delay_s(effects, *call)) for effects, call in calls.items()]
            errors[row, column] = abs(np.median(np.add(fluid_s, delays_s)) / run.time_s - 1)

    pattern, fits = np.array([run.pattern for run in runs]), errors[:-1]
    held_out = np.empty(len(runs))
    for is_out in (pattern == name for name in set(pattern)):
        held_out[is_out] = fits[fits[:, ~is_out].mean(axis=1).argmin(), is_out]
    print("best on all runs: share {:.2f}, round trips {:g}".format(*GRID[fits.mean(axis=1).argmin()]))
    for name, found in (("as shipped", errors[-1]), ("each pattern left out", held_out)):
        print("{}: median {:.1%}, 90th percentile {:.1%}".format(name, *np.percentile(found, [50, 90])))


if __name__ == "__main__":
    main()
