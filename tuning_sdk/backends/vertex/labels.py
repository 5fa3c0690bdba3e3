"""The labels by which a job's resources are found again. They are stored in users' projects, so the keys stay."""

import hashlib
import re

JOB = "tuning-sdk-job"
ATTEMPT = "tuning-sdk-attempt"
BASE_MODEL = "tuning-sdk-base-model"


def model_label(reference: str) -> str:
    """Return a legal label value that only this model has: the end of its name, then a hash of the whole."""
    readable = re.sub(r"[^a-z0-9]+", "-", reference.lower())[-50:].strip("-")
    return f"{readable}-{hashlib.sha256(reference.encode(errors='surrogateescape')).hexdigest()[:12]}"


def job_labels(job_id: str, base_model: str) -> dict[str, str]:
    return {JOB: job_id, BASE_MODEL: model_label(base_model)}
