"""From the machines that fit to the one that is taken, its alternatives and its fallbacks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tuning_sdk.accelerators import Machine, Strategy
from tuning_sdk.errors import CostLimitError, QuotaError
from tuning_sdk.planning.front import pareto_front
from tuning_sdk.planning.selection import Offer, Quota
from tuning_sdk.request import TuningRequest
from tuning_sdk.units import duration, usd

# Vertex AI cancels a pipeline step after seven days.
LONGEST_JOB_SECONDS = 7 * 86400
_MOST_FALLBACKS = 3
# With no cost limit, a fallback may cost this factor more, or this sum more for a small job.
_FALLBACK_FACTOR, _FALLBACK_USD = 1.5, 2.0


@dataclass
class Choice:
    """Narrows offers down. A preference gives way when no offer meets it; quota and the cost limit never do."""

    offers: list[Offer]
    rejected: list[tuple[Machine, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    alternatives: list[Offer] = field(default_factory=list)
    fallbacks: list[Offer] = field(default_factory=list)

    def decide(self, request: TuningRequest, quota: Quota, location: str | None, tpu_is_proven: bool) -> Offer:
        if isinstance(quota, Mapping):
            self._keep_within_quota(quota, request.strategy, location)
        if request.pipeline_parameters.get("dtype") not in ("float16", "float32"):
            self._prefer(lambda offer: offer.machine.bf16, "it has no bfloat16; name it in accelerator to use float16")
        if limit := request.max_cost_usd:
            cheapest = min(self.offers, key=_cost)
            if not self._prefer(lambda offer: offer.usd <= limit, f"it would cost more than {usd(limit)}"):
                raise CostLimitError(
                    f"The cheapest plan costs about {usd(cheapest.usd)}, on {cheapest.machine.label} for "
                    f"{duration(cheapest.seconds)}, and max_cost_usd is {limit:g}. "
                    'Raise the limit, train for fewer steps, or try strategy="spot".'
                )
        if not self._prefer(lambda offer: offer.seconds < LONGEST_JOB_SECONDS, "it would take over Vertex AI's 7 days"):
            self.notes.append("Vertex AI ends a job after 7 days. resume() continues it from its last checkpoint.")
        key = _cost if request.optimize_for == "cost" else _time
        eligible = sorted(self.offers, key=key)
        if not tpu_is_proven and (gpus := [offer for offer in eligible if offer.machine.accelerator_type == "GPU"]):
            if gpus[0] is not eligible[0]:
                self.notes.append(
                    f"{eligible[0].machine.label} ranks higher, but no run on a real TPU is in the registry. "
                    'To take it, pass accelerator_type="TPU".'
                )
            eligible = gpus
        return self._with_default_quota(eligible, request.strategy) if quota == "default" else eligible[0]

    def _prefer(self, test: Callable[[Offer], bool], reason: str | Callable[[Machine], str]) -> bool:
        kept = [offer for offer in self.offers if test(offer)]
        if kept and len(kept) < len(self.offers):
            dropped = (offer.machine for offer in self.offers if not test(offer))
            self.rejected += [(machine, reason(machine) if callable(reason) else reason) for machine in dropped]
            self.offers = kept
        return bool(kept)

    def _keep_within_quota(self, quota: Mapping[str, int], strategy: Strategy, location: str | None) -> None:
        def allowed(machine: Machine) -> int:
            return quota.get(machine.quota_id_for(strategy), machine.chips)

        def shortfall(machine: Machine) -> str:
            name = machine.quota_id_for(strategy)
            return f"it needs {machine.chips} of the quota {name}, and the project has {allowed(machine)}"

        if not self._prefer(lambda offer: offer.machine.chips <= allowed(offer.machine), shortfall):
            machine = min(self.offers, key=lambda offer: (not offer.machine.bf16, offer.usd)).machine
            metric = f" ({machine.quota_metric})" if machine.quota_metric and strategy == "standard" else ""
            raise QuotaError(
                f"The project's quota in {location} allows no machine that fits. The cheapest is {machine.label}: "
                f"{shortfall(machine)}{metric}. Ask for more at https://console.cloud.google.com/iam-admin/quotas, "
                "or name another region."
            )

    def _with_default_quota(self, eligible: list[Offer], strategy: Strategy) -> Offer:
        given = [offer for offer in eligible if offer.machine.chips <= offer.machine.default_quota]
        if given and strategy == "standard":
            if given[0] is not eligible[0]:
                self.notes.append(
                    "The project's quota could not be read, so the plan takes a machine that new projects have quota "
                    f"for. If you have quota for {eligible[0].machine.label}, name it in machine_type."
                )
            return given[0]
        needed = eligible[0].machine
        self.notes.append(
            f"The project's quota could not be read. The job needs {needed.chips} of {needed.quota_id_for(strategy)}, "
            "which a new project may not have."
        )
        return eligible[0]

    def set_beside(self, best: Offer, request: TuningRequest) -> None:
        """Sort the other offers into alternatives, fallbacks and those that are beaten."""
        fallback_limit = request.max_cost_usd or max(_FALLBACK_FACTOR * best.usd, best.usd + _FALLBACK_USD)
        front = {id(offer): offer for offer in pareto_front(self.offers, _cost)}
        self.alternatives = [offer for offer in front.values() if offer is not best]
        for offer in self.offers:
            if offer is not best and id(offer) not in front:
                better = next(
                    other for other in front.values() if other.usd <= offer.usd and other.seconds <= offer.seconds
                )
                figures = f"{usd(offer.usd)} for {duration(offer.seconds)}"
                reason = f"it fits, at {figures}, but {better.machine.name} is as cheap and as fast"
                self.rejected.append((offer.machine, reason))
        chips = {best.machine.chip}  # machines of one chip run out of stock, and of quota, together
        for offer in sorted(self.offers, key=_cost if request.optimize_for == "cost" else _time):
            alike = offer.machine.accelerator_type == best.machine.accelerator_type
            if (
                alike
                and offer.machine.chip not in chips
                and offer.usd <= fallback_limit
                and len(chips) <= _MOST_FALLBACKS
            ):
                chips.add(offer.machine.chip)
                self.fallbacks.append(offer)


def _cost(offer: Offer) -> tuple[float, float]:
    return offer.usd, offer.seconds


def _time(offer: Offer) -> tuple[float, float]:
    return offer.seconds, offer.usd
