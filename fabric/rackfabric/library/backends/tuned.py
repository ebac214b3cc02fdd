"""Tuned software: a library written for the hardware, which has every algorithm and takes the fastest.

It keeps the kernels of today's library too, so it is never the slower of the two.
"""

from dataclasses import replace
from functools import cached_property

from rackfabric.library.interface import BROADCAST_AND_REDUCE, Form, Library, library_of
from rackfabric.library.timing import LL128, HopCost, Mode


class Tuned(Library):
    """What a library could do on this hardware, with the costs that were measured for today's."""

    @cached_property
    def builds_on(self) -> Library | None:
        return None if isinstance(self._todays, Tuned) else self._todays

    @cached_property
    def _todays(self) -> Library:
        library = self.settings.model_copy(update={"algorithms": self.settings.today})
        return library_of(
            replace(self.cluster, settings=self.cluster.settings.model_copy(update={"library": library}))
        )

    def cost(self, form: Form, protocol: str, in_graph: bool = False) -> Mode:
        return (self._todays.cost if form.is_inherited else super().cost)(form, protocol, in_graph)

    def protocols(self, form: Form) -> list[str]:
        if form.is_inherited:
            return self._todays.protocols(form)
        protocols = super().protocols(form)
        return protocols if _keeps_nccl_kernels(form) else [name for name in protocols if name != LL128]

    def network_exchange_efficiency(self) -> float:
        return max(super().network_exchange_efficiency(), self.settings.exchange_efficiency)

    def step(self, form: Form, protocol: str) -> HopCost:
        step = super().step(form, protocol)
        if form.algorithm == "ring" and form.crosses and not _keeps_nccl_kernels(form):
            return HopCost(step.inside_s + self.settings.network_ring_step, step.across_s)
        return step

    def notes_on_settings(self) -> list[str]:
        notes, figures = super().notes_on_settings(), self.cluster.topology.figures
        forced = (figures.get(key) for key in ("library.nccl_algo", "library.nccl_proto"))
        if any(figure and figure.status == "user" for figure in forced):
            notes.append(
                "A forced NCCL algorithm or protocol has no effect on tuned software. Use --software today."
            )
        return notes


def _keeps_nccl_kernels(form: Form) -> bool:
    return form.crosses and form.collective in BROADCAST_AND_REDUCE


LIBRARY = Tuned
