"""From a request to a running job: read the data, plan, check, stage and submit, in that order."""

import contextlib
import dataclasses
import secrets
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from tuning_sdk import settings
from tuning_sdk.architectures import ModelShape
from tuning_sdk.backends.selection import CLOUD_PARAMETERS, backend_of, choose_backend, vertex_backend
from tuning_sdk.errors import InvalidRequestError, ModelError, TuningError
from tuning_sdk.model_files import ModelFiles
from tuning_sdk.pipeline.folder import JobFolder
from tuning_sdk.pipeline.overrides import apply_overrides
from tuning_sdk.pipeline.parameters import PipelineParameters
from tuning_sdk.pipeline.records import DataSource, ErrorRecord, JobRecord
from tuning_sdk.planning import TuningPlan, plan_job
from tuning_sdk.request import TuningRequest

if TYPE_CHECKING:
    from tuning_sdk.datasets import ChatFormat
    from tuning_sdk.datasets.examples import Examples


@dataclasses.dataclass(frozen=True)
class TokenisedData:
    chat_format: "ChatFormat"
    train: "Examples"
    evaluation: "Examples | None"


@dataclasses.dataclass(frozen=True)
class PlannedJob:
    """A plan with all that submitting it takes. Nothing has been written or uploaded yet."""

    plan: TuningPlan
    model: ModelFiles
    data: TokenisedData | None


def plan_tuning(
    request: TuningRequest, shape: ModelShape, model: ModelFiles | str, training_data: Any = None
) -> PlannedJob:
    """Plan a job. Without data no file of the model is read, so a name for it is enough."""
    request = apply_overrides(request)
    overrides = dict(request.pipeline_parameters)
    files = model if isinstance(model, ModelFiles) else ModelFiles(model)
    reference, revision = overrides.pop("large_model_reference", ""), overrides.pop("model_revision", "")
    if reference not in ("", files.reference) or revision:
        files = ModelFiles(reference or files.reference, revision)
        shape = ModelShape.from_config(files.config)
    cloud = dataclasses.replace(
        settings.current(), **{name: overrides[name] for name in CLOUD_PARAMETERS if overrides.get(name)}
    )
    backend = choose_backend(request, cloud.project)
    data = None if training_data is None else _tokenise(request, shape, files, training_data)

    location = request.tuning_job_location or cloud.location
    quota: Any = None
    if backend == "vertex" and cloud.project:
        vertex = vertex_backend(cloud)
        location = location or vertex.default_location() or settings.DEFAULT_LOCATION
        limits = vertex.read_quota(location)
        quota = "default" if limits is None else limits
    if backend == "vertex":
        overrides |= {name: value for name in CLOUD_PARAMETERS if (value := getattr(cloud, name))}
    plan = plan_job(
        request.model_copy(update={"pipeline_parameters": overrides}),
        shape,
        model_reference=files.reference,
        backend=backend,
        location=location if backend == "vertex" else None,
        examples=data.train if data else None,
        evaluation=data.evaluation if data else None,
        quota=quota,
    )
    return PlannedJob(plan, files, data)


def _tokenise(request: TuningRequest, shape: ModelShape, model: ModelFiles, training_data: Any) -> TokenisedData:
    from tuning_sdk.datasets import ChatFormat, prepare_examples

    def prepare(source: Any, chat_format: ChatFormat) -> "Examples":
        return prepare_examples(
            source,
            chat_format,
            max_context_length=request.max_context_length,
            model_limit=shape.max_positions,
            long_examples=request.long_examples,
            columns=request.columns,
        )

    base_format = ChatFormat.load(model, request.default_context)
    train = prepare(training_data, base_format)
    tuned_format = base_format.trained_on(train)
    held_out = request.tuning_evaluation_spec.evaluation_data
    return TokenisedData(tuned_format, train, None if held_out is None else prepare(held_out, tuned_format))


def new_id(prefix: str) -> str:
    """Return a name that sorts by time, is legal on Vertex AI, and that no other call gets."""
    return f"{prefix}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"


def check_job(job: PlannedJob) -> PipelineParameters:
    """Raise if the job could not run, and return its parameters with the model's revision pinned."""
    parameters = PipelineParameters.model_validate(job.plan.pipeline_parameters)
    if job.data is None:
        raise InvalidRequestError("Tuning needs training_data: a file, a DataFrame or a list of rows.")
    if parameters.backend == "vertex" and not parameters.project:
        raise InvalidRequestError(
            f"This job needs Vertex AI, and no project is named. Nothing was submitted.\n{job.plan}\n"
            'To run it, call tuning_sdk.init(project="...", staging_bucket="gs://..."), or pass --project and '
            "--staging-bucket. To tune on this machine, name no accelerator, machine or region."
        )
    if job.model.base:
        raise ModelError(
            f"{job.model.reference} is an adapter. Tune its base model, {job.model.base.reference}, "
            "or export it merged and tune that."
        )
    if not job.model.has_weights():
        raise ModelError(f"{job.model.reference} has no safetensors weights. It can be planned for, but not tuned.")
    parameters = parameters.model_copy(update={"model_revision": job.model.revision or ""})
    backend_of(parameters).check(parameters, job.model)
    return parameters


def stage_job(job: PlannedJob, parameters: PipelineParameters, job_id: str, model_class: str) -> JobFolder:
    """Write the job folder, with all that the worker needs. An interrupted call leaves none."""
    assert job.data is not None
    backend = backend_of(parameters)
    parameters = backend.stage(parameters, job.model)
    folder = JobFolder(backend.jobs_root() / job_id)
    train, evaluation = job.data.train, job.data.evaluation
    located = {
        "job_id": job_id,
        "output_dir": folder.root.uri,
        "data_fingerprint": train.fingerprint,
        "evaluation_data_uri": "" if evaluation is None else folder.evaluation_data.uri,
    }
    sources = [examples.source for examples in (train, evaluation) if examples is not None and examples.source]
    record = JobRecord(
        id=job_id,
        created_at=datetime.now(UTC),
        model_class=model_class,
        base_model=job.model.reference,
        plan=job.plan.model_dump(mode="json"),
        parameters=parameters.model_copy(update=located),
        sources=tuple(DataSource(path=str(path), sha256=digest) for path, digest in sources),
    )
    parts = [
        (folder.chat_format, job.data.chat_format),
        (folder.train_data, train),
        (folder.evaluation_data, evaluation),
    ]
    try:
        for location, part in parts:
            if part is not None:
                with location.writing() as path:
                    part.save(path)
        folder.write_record(record)
    except BaseException:
        with contextlib.suppress(TuningError):
            folder.root.delete()
        raise
    return folder


def start_run(folder: JobFolder, record: JobRecord) -> None:
    """Hand the job to its back end. If that fails, the folder keeps the reason, and `resume()` can try again."""
    try:
        backend_of(record.parameters).submit(folder, record)
    except TuningError as error:
        # The request may have arrived all the same. Marked cancelled, such a run rents nothing.
        failed = record.model_copy(update={"cancelled": True, "submission_error": ErrorRecord.of(error)})
        with contextlib.suppress(TuningError):
            folder.write_record(failed)
        raise
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"The job may have started. To see, run: tuning-sdk jobs show {record.id}")
        raise


def submit(job: PlannedJob, model_class: str) -> JobFolder:
    """Check, stage and start a planned job."""
    folder = stage_job(job, check_job(job), new_id("tune"), model_class)
    start_run(folder, folder.read_record())
    return folder
