"""A request, a model's shape and its data in; a plan out. Nothing is started or written."""

import json
import math
from typing import TYPE_CHECKING, Any

from tuning_sdk.accelerators import catalog, with_clusters
from tuning_sdk.architectures import ModelShape
from tuning_sdk.errors import InvalidRequestError, ModelError
from tuning_sdk.pipeline.parameters import PipelineParameters
from tuning_sdk.planning.advice import advise
from tuning_sdk.planning.choice import LONGEST_JOB_SECONDS, Choice
from tuning_sdk.planning.cpu_workload import on_cpu
from tuning_sdk.planning.job import Job, Pinned
from tuning_sdk.planning.local import local_share
from tuning_sdk.planning.plan import Dimensions, Quote, Rejection, TuningPlan
from tuning_sdk.planning.registry import load_registry
from tuning_sdk.planning.remedies import more_room, nothing_fits
from tuning_sdk.planning.schedule import resolve_schedule
from tuning_sdk.planning.selection import Market, Quota, Wanted
from tuning_sdk.planning.tpu_memory import UNTESTED_NOTE
from tuning_sdk.planning.workload import Workload, measure_workload
from tuning_sdk.request import BackendName, TuningRequest
from tuning_sdk.settings import DEFAULT_LOCATION
from tuning_sdk.validation import plain_errors

if TYPE_CHECKING:
    from tuning_sdk.datasets.examples import Examples

_CONSTRAINTS = (*Pinned._fields, "tpu_topology", "replica_count")
_SYSTEM_DISK_GB = 60  # the image and the packages installed into it


def plan_job(
    request: TuningRequest,
    shape: ModelShape,
    *,
    model_reference: str,
    backend: BackendName,
    location: str | None,
    examples: "Examples | None" = None,
    evaluation: "Examples | None" = None,
    quota: Quota = None,
    cpu_threads: int | None = None,
    runners_up: bool = True,
) -> TuningPlan:
    """Choose the machine and layout of a job, and resolve every default.

    `quota` holds the project's limits by id. "default" means that they could not be read, and `None` that there is
    no project. `cpu_threads` is a local job's share of the cores, if it won't have them all. Without
    `runners_up` the plan has no alternatives, fallbacks or rejections, and is made sooner.

    Raises:
        NoMachineFitsError: with the limiting part and the changes that would fit.
        CostLimitError: every machine that fits costs more than `max_cost_usd`.
        QuotaError: machines fit, but the project has quota for none of them.
    """
    # Without data nothing can be submitted, so there a quantized model is quoted, with a note.
    if shape.quantization and (examples is not None or request.method == "full"):
        raise ModelError(_quantized(shape))
    local, overrides = backend == "local", request.pipeline_parameters
    here = local_share(request, Pinned.of(overrides), cpu_threads) if local else None
    workload = _workload(request, examples)
    schedule = resolve_schedule(request, shape, examples, evaluation)
    longest = max(workload.longest, 0 if evaluation is None else evaluation.longest)
    if here and not here.accelerator_type and examples is not None and overrides.get("engine") != "jax":
        steps = schedule.parameters["train_steps"]
        workload = on_cpu(
            workload, shape, examples, evaluation, request.batch_size, request.shuffle, request.seed, steps
        )
    if evaluation is not None:
        workload = workload.with_evaluation(evaluation.longest)
    job = Job(shape, request.method, request.lora_rank, request.options.lora_dropout, workload, Pinned.of(overrides))
    registry = load_registry(request.options.registry_file)
    support = registry.support_for(shape)
    listed = with_clusters(catalog(request.options.machines_file))
    cloud = Market(
        listed, Wanted(location=DEFAULT_LOCATION), schedule.timed_steps, support, local=False, saves=schedule.saves
    )
    if here:
        market = Market([here], Wanted(), schedule.timed_steps, support, local=True, saves=schedule.saves)
    else:
        market = Market(
            listed, _wanted(request, location), schedule.timed_steps, support, local=False, saves=schedule.saves
        )
    ranking = market.rank(job)
    if not ranking.offers:
        raise nothing_fits(job, market, ranking, cloud)
    choice = Choice(ranking.offers)
    best = ranking.offers[0] if local else choice.decide(request, quota, market.wanted.location, registry.has_tpu_run)
    if runners_up and not local:
        choice.set_beside(best, request)
    quote, fallbacks = market.quote(job, best), [market.quote(job, offer) for offer in choice.fallbacks]

    advice = advise(quote.memory.required_bytes, quote.machine.usable_bytes_per_device or 0, quote.memory.parts)
    if advice.fit == "tight":
        advice = advice.model_copy(update={"remedies": tuple(more_room(job, market, best, choice.offers))})
    verdict = support.check(request, model_reference, quote, longest)
    parameters = {
        **_requested(request),
        **schedule.parameters,
        **({} if request.learning_rate else verdict.defaults),
        **_on_machine(quote, local),
        "backend": backend,
        "large_model_reference": model_reference,
        "max_context_length": request.max_context_length or longest,
        "location": market.wanted.location or "",
        "tuned_model_location": "" if local else request.tuned_model_location or market.wanted.location,
        "fallbacks": json.dumps([_on_machine(other, local) | _rented(overrides) for other in fallbacks]),
    }
    parameters |= {name: value for name, value in overrides.items() if name not in _CONSTRAINTS}
    with plain_errors(PipelineParameters):
        checked = PipelineParameters.model_validate(parameters)
    notes = [
        *schedule.notes,
        *choice.notes,
        *_notes(request, job, quote, verdict.evidence == "measured"),
        *verdict.notes,
    ]
    rejected = ranking.rejected + choice.rejected if runners_up else []
    return TuningPlan(
        **dict(quote),
        model=Dimensions.of(shape),
        total_parameters=shape.total_parameters,
        trainable_parameters=job.trainable_parameters,
        workload=job.workload,
        advice=advice,
        evidence=verdict.evidence,
        alternatives=tuple(market.quote(job, offer) for offer in choice.alternatives),
        fallbacks=tuple(fallbacks),
        rejected=tuple(Rejection(name=m.name, label=m.label, reason=why) for m, why in rejected),
        notes=(*notes, str(advice)) if advice.fit == "tight" else tuple(notes),
        pipeline_parameters=checked.model_dump(),
    )


def _quantized(shape: ModelShape) -> str:
    assert shape.quantization
    return (
        f"The model's weights are quantized ({shape.quantization.method}), and the trainer starts from unquantized "
        'ones. To tune it, name the original model, with method="qlora" to train in 4 bits.'
    )


def _workload(request: TuningRequest, examples: "Examples | None") -> Workload:
    if examples is not None:
        return measure_workload(examples, request.batch_size, request.shuffle)
    if not request.max_context_length:
        raise InvalidRequestError("A plan needs training_data, or else max_context_length: the tokens in an example.")
    return Workload.uniform(request.max_context_length, request.batch_size)


def _wanted(request: TuningRequest, location: str | None) -> Wanted:
    if request.options.reservation and not request.machine_type:
        raise InvalidRequestError("A job must match its reservation exactly, so name the reservation's machine_type.")
    return Wanted(
        accelerator_type=request.accelerator_type,
        accelerator=request.accelerator,
        accelerator_count=request.accelerator_count,
        machine_type=request.machine_type,
        tpu_topology=request.pipeline_parameters.get("tpu_topology"),
        replica_count=request.pipeline_parameters.get("replica_count"),
        location=location or DEFAULT_LOCATION,
        strategy=request.strategy,
    )


def _requested(request: TuningRequest) -> dict[str, Any]:
    """Return the parameters that the request states under their own names."""
    spec = request.tuning_evaluation_spec
    stated = {**dict(request), **dict(request.options), **dict(spec), "tensorboard_resource_id": spec.tensorboard}
    return {
        name: stated[name]
        for name in stated.keys() & PipelineParameters.model_fields.keys()
        if stated[name] is not None
    }


def _on_machine(quote: Quote, local: bool) -> dict[str, Any]:
    """Return the parameters that differ from one machine to the next."""
    parameters = quote.machine.pipeline_parameters() | quote.layout.model_dump()
    if local:
        return parameters
    timeout = min(LONGEST_JOB_SECONDS, 1800 + 2 * quote.duration_seconds_range[1])
    disk_gb = _SYSTEM_DISK_GB + 1.1 * quote.memory.disk_bytes / 1e9
    return parameters | {
        "usd_per_hour": quote.usd_per_hour,
        "timeout_seconds": math.ceil(timeout),
        "boot_disk_gb": min(64000, 50 * max(2, math.ceil(disk_gb / 50))),
    }


def _rented(overrides: dict[str, Any]) -> dict[str, Any]:
    return {name: overrides[name] for name in ("timeout_seconds", "boot_disk_gb") if name in overrides}


def _notes(request: TuningRequest, job: Job, quote: Quote, measured: bool) -> list[str]:
    shape, kind, notes = job.shape, quote.machine.accelerator_type, []
    if shape.quantization:
        notes.append(f"This plan is a quote only, for the weights as stored. {_quantized(shape)}")
    if shape.max_positions and job.workload.longest > shape.max_positions:
        notes.append(f"The model reads at most {shape.max_positions:,} tokens, so tuning refuses longer examples.")
    if not shape.family.fast_path:
        notes.append(
            f"{shape.model_type} models take the plain path: it is correct, but shares no prefix and is slower."
        )
    if request.method == "qlora" and any(layer.routed for layer, _ in shape.distinct_layers):
        notes.append("QLoRA leaves a mixture's experts in 16 bits, so it saves little memory on this model.")
    if quote.layout.dtype == "float16":
        notes.append("The job runs in float16 with loss scaling. A model that was trained in bfloat16 may overflow.")
    if kind == "TPU" and not measured:
        notes.append(UNTESTED_NOTE)
    elif kind == "GPU" and not measured:
        notes.append("Memory and speed are estimates: the registry has no run of this job on a real GPU.")
    if quote.prices_as_of and quote.prices_as_of[:1].isdigit():
        notes.append(
            f"Prices are of {quote.prices_as_of}. The catalog's are us-central1's list prices with Vertex AI's "
            "15% fee, and leave out disks and storage."
        )
    if request.strategy == "spot" and quote.prices_as_of:
        notes.append("Each preemption of a spot machine adds a start-up and the steps since the last checkpoint.")
    return notes
