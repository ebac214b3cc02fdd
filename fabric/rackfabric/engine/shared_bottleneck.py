"""Name the bottleneck of a phase that other work, or a fault, held back."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from rackfabric.base.arrays import Floats, Ints, offsets, ratio, sum_by
from rackfabric.engine.contention import Column, Contention
from rackfabric.engine.planning.bottleneck import Bottleneck, busiest
from rackfabric.engine.timeline import PhaseRun, Timeline, TrafficRecord

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from rackfabric.collectives.schedule import Phase


class SharedBottlenecks:
    """Sums a timeline's traffic on the solver's rows, of which a job has far fewer than it has links."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline = replace(timeline, sent=_summed_records(timeline.sent))
        self._of_phase: dict[Phase, list[int]] = defaultdict(list)
        self._under: dict[Contention, list[int]] = defaultdict(list)
        for number, sent in enumerate(timeline.sent):
            self._of_phase[sent.load.phase].append(number)
            self._under[sent.column.contention].append(number)
        self._traffic = cache(self._traffic_under)

    def of(self, phase_run: PhaseRun) -> Bottleneck:
        """Name the busiest of the resources that a phase used, counting everything that ran beside it.

        If parts failed or came back meanwhile, the state in which the phase spent longest counts.
        """
        starts_s, ends_s = self._timeline.sent_s
        beside = np.flatnonzero((ends_s >= phase_run.start_s) & (starts_s <= phase_run.end_s))
        starts_s, ends_s = starts_s[beside], ends_s[beside]
        spent_s = np.minimum(ends_s, phase_run.end_s) - np.maximum(starts_s, phase_run.start_s)
        spent_as_s: dict[Column, float] = defaultdict(float)
        for place in np.flatnonzero(np.isin(beside, self._of_phase[phase_run.load.phase])).tolist():
            spent_as_s[self._timeline.sent[beside[place]].column] += spent_s[place]
        column = max(spent_as_s, key=spent_as_s.__getitem__)

        first, part, amount, busy_s = self._traffic(column.contention)
        inside = np.where(ends_s > starts_s, ratio(spent_s, ends_s - starts_s), 1.0)
        in_state = (beside >= first) & (beside < first + len(part))
        records, load, footprint = beside[in_state] - first, column.phase_load, column.footprint
        amounts = sum_by(part[records], amount[records] * inside[in_state], busy_s.shape[1])
        on_rows_s = np.asarray(busy_s[footprint.rows] @ amounts)
        on_rows_s[np.isinf(footprint.busy_s)] = np.inf
        on_resources_s = np.append(on_rows_s, 0.0)[footprint.merged_into]
        return busiest(load.router.resources, load.rows, on_resources_s, load.unevenness)

    def _traffic_under(self, contention: Contention) -> tuple[int, Ints, Floats, "csr_array[np.float64]"]:
        """Return one state's first record, each of its records as an amount of a part, and rows x parts.

        A state's records are consecutive. A part is a column that moved in step, or else one record of flows.
        """
        from scipy.sparse import csc_array

        records = [self._timeline.sent[number] for number in self._under[contention]]
        contention.update(sent.column for sent in records)
        parts: dict[Column | int, int] = {}
        part, amount, rows, busy_s = [], [], list[Ints](), []
        for number, sent in enumerate(records):
            is_by_flow = isinstance(sent.size_bytes, np.ndarray)
            part.append(parts.setdefault(number if is_by_flow else sent.column, len(parts)))
            amount.append(1.0 if is_by_flow else sent.size_bytes)
            if len(parts) > len(rows):
                rows.append(sent.column.footprint.rows)
                busy_s.append(_flows_busy_s(sent) if is_by_flow else sent.column.footprint.busy_s)
        entries = np.nan_to_num(np.concatenate(busy_s), posinf=0.0), np.concatenate(rows)
        matrix = csc_array((*entries, offsets(np.array(list(map(len, rows))))), (contention.rows, len(rows)))
        return self._under[contention][0], np.array(part), np.array(amount), matrix.tocsr()


def _summed_records(records: Iterable[TrafficRecord]) -> list[TrafficRecord]:
    """Sum what one column sent between the same two times. N steps that run at once leave N^2 records."""
    first: dict[object, TrafficRecord] = {}
    total_bytes: dict[object, Floats | float] = defaultdict(float)
    for sent in records:
        key = sent.start_s, sent.end_s, sent.load, sent.column
        first.setdefault(key, sent)
        total_bytes[key] += sent.size_bytes
    return [sent._replace(size_bytes=total_bytes[key]) for key, sent in first.items()]


def _flows_busy_s(sent: TrafficRecord) -> Floats:
    """Return how long a record of flows kept each row of its column's footprint busy."""
    assert isinstance(sent.size_bytes, np.ndarray)
    footprint = sent.column.footprint
    share = sent.load.carried(sent.size_bytes, footprint.places) / sent.load.per_unit[footprint.places]
    return share * np.where(np.isinf(footprint.busy_s), 0.0, footprint.busy_s)
