"""The forms in which a transfer can run, each with its schedule. planner.py chooses among them."""

from collections.abc import Hashable, Sequence
from functools import cache, partial

import numpy as np

from rackfabric.base.arrays import Ints, distinct_pairs
from rackfabric.collectives import catalog
from rackfabric.collectives.direct import at_once
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.matrices import Algorithm, algorithm_name, schedule_of
from rackfabric.collectives.names import ALL_TO_ALL
from rackfabric.collectives.schedule import Schedule
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.planning.routes import Routes
from rackfabric.jobs.tasks import Exchange, Transfer
from rackfabric.library.interface import Form, Library
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import Graph, Mesh

_OPTION_OF = {"direct": "pxn", "halving-doubling": "pat"}

Forms = list[tuple[Form, Schedule]]


class FormBuilder:
    """Its cached `schedules` hold under any faults, so the planners of one wiring can share them."""

    def __init__(self, cluster: Cluster, library: Library, routes: Routes) -> None:
        self._cluster, self._library, self._routes = cluster, library, routes
        self.schedules: dict[Hashable, Forms] = {}
        self._rings: dict[Hashable, tuple[dict[str, list[Pairs]], dict[str, Forms]]] = {}

    @property
    def in_switch(self) -> bool:
        settings = self._cluster.settings
        return settings.scale_up.in_switch_reduction and settings.routing.scale_up != "hashed"

    def offered(self, work: Transfer, gpus: Ints) -> Forms:
        """Return the forms that the library offers, or else those of the algorithm that the user named."""
        if isinstance(work, Exchange):
            return self._exchange(work, gpus)
        groups = gpus[work.groups]
        if isinstance(work.algorithm, Dispatcher):
            return self._experts(work.name, work.algorithm, groups)
        if not isinstance(work.algorithm, str):
            return self._collective(work.name, [work.algorithm], groups)
        algorithms = catalog.algorithms_for(work.name, work.algorithm, in_switch=self.in_switch)
        forms = self._collective(work.name, algorithms, groups)
        if "ring" in algorithms and isinstance(self._cluster.wiring.scale_up, Graph) and groups.shape[1] > 2:
            forms = self._rings_in_the_wiring(work.name, groups) + forms
        offered = [(form, schedule) for form, schedule in forms if self._library.offers(form)] or forms
        if other := self._library.builds_on:
            offered += self._inherited(other, offered, groups)
        return offered

    def _inherited(self, other: Library, own: Forms, groups: Ints) -> Forms:
        """Return the forms that another library offers. Only PAT and PXN need schedules of their own."""
        name, options = own[0][0].collective, other.schedule_options(own[0][0])
        differing = [algorithm for algorithm, option in _OPTION_OF.items() if options.get(option)]
        differing = [
            algorithm for algorithm in differing if any(form.algorithm == algorithm for form, _ in own)
        ]
        forms = [(form, schedule) for form, schedule in own if form.algorithm not in differing]
        forms += self._collective(name, differing, groups, other)
        return [
            (form._replace(is_inherited=True), schedule) for form, schedule in forms if other.offers(form)
        ]

    def _collective(
        self, name: str, algorithms: Sequence[str | Algorithm], groups: Ints, library: Library | None = None
    ) -> Forms:
        domain = self._cluster.domain
        hall = self._cluster.hall if self._cluster.settings.halls.count > 1 else None
        # All algorithms share these two. They are lazy, because cached schedules need neither.
        direct = cache(partial(self._direct_form, name, groups))

        @cache
        def laid_out() -> catalog.LaidOut:
            is_graph = isinstance(self._cluster.wiring.scale_up, Graph)  # Its GPUs' numbers mean nothing.
            ordered = groups if is_graph else catalog.in_hardware_order(name, groups, domain)
            return catalog.lay_out(name, ordered, domain, hall)

        def built(algorithm: str | Algorithm) -> Forms:
            if not isinstance(algorithm, str):  # Each phase of a user's algorithm runs as a direct exchange.
                form = direct()._replace(label=algorithm_name(algorithm))
                return [(form, schedule_of(algorithm, groups, domain))]
            schedules = catalog.schedules(
                name, algorithm, laid_out(), **self._schedule_options(direct(), library or self._library)
            )
            return [(direct()._replace(algorithm=algorithm, variant=own.variant), own) for own in schedules]

        found, placement = [], groups.tobytes()
        for algorithm in algorithms:
            key = (
                name,
                algorithm if isinstance(algorithm, Hashable) else object(),
                groups.shape,
                placement,
                library is None,
            )
            if key not in self.schedules:
                self.schedules[key] = built(algorithm)
            found += self.schedules[key]
        return found

    def _experts(self, name: str, dispatcher: Dispatcher, groups: Ints) -> Forms:
        """Only `all-to-all` goes through the collective library. The others have kernels of their own."""
        if (key := (name, dispatcher, groups.shape, groups.tobytes())) not in self.schedules:
            form = self._direct_form("all-to-all" if dispatcher.name == ALL_TO_ALL else name, groups)
            pxn = self._library.schedule_options(form).get("pxn", False)
            schedule = dispatcher.schedule(name, catalog.lay_out(name, groups, self._cluster.domain), pxn)
            self.schedules[key] = [(form._replace(label=dispatcher.name, variant=schedule.variant), schedule)]
        return self.schedules[key]

    def _direct_form(self, name: str, groups: Ints) -> Form:
        group, _, cell = distinct_pairs(
            np.arange(groups.size) // groups.shape[1], self._cluster.domain[groups.ravel()]
        )
        return Form(
            name, "direct", "", groups.shape[1], int(np.bincount(cell).max()), int(np.bincount(group).max())
        )

    def _schedule_options(self, form: Form, library: Library) -> dict[str, bool]:
        """Return what the hardware and the library add to the algorithms' schedules."""
        out = self._cluster.settings.scale_out
        return {
            "mesh": isinstance(self._cluster.wiring.scale_up, Mesh),
            "reducing_network": bool(out and out.in_switch_reduction),
            **library.schedule_options(form),
        }

    def _rings_in_the_wiring(self, name: str, groups: Ints) -> Forms:
        """Return the rings found in an imported graph. Unlike other schedules, they depend on the faults."""
        from rackfabric.routing.rings.find import ring_families  # imports numba

        key, ranks = (groups.shape, groups.tobytes()), groups.shape[1]
        if key not in self._rings:
            self._rings[key] = ring_families(self._routes.router, groups), {}
        families, forms = self._rings[key]
        if name not in forms:
            forms[name] = [
                (
                    Form(name, "ring", variant, ranks, ranks),
                    catalog.ring_schedule(name, groups, hops, variant),
                )
                for variant, hops in families.items()
            ]
        return forms[name]

    def _exchange(self, work: Exchange, gpus: Ints) -> Forms:
        key = (work.pattern, gpus[work.ranks].tobytes())
        if key not in self.schedules:
            pattern = work.pattern.placed(gpus[None, :])
            targets, sources = catalog.most_peers(pattern, self._cluster.domain)
            phase = at_once(pattern, targets)
            form, schedule = Form("traffic", "direct"), Schedule(())
            if work.pattern.count:
                form, schedule = self._direct_form("traffic", gpus[None, work.ranks]), Schedule((phase,))
                form = form._replace(peers=targets | sources)
                if not phase.steps.across:  # Ranks in several domains may still send only inside their own.
                    form = form._replace(ranks=form.local_ranks, domains=1)
            self.schedules[key] = [(form, schedule)]
        return self.schedules[key]
