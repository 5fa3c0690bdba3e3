"""The client's calls to Vertex AI, when they fail."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from google.auth.exceptions import RefreshError, TransportError

import tuning_sdk
from tests.rehearsal.machines import NO_QUOTA, succeeds
from tuning_sdk.backends.vertex import api
from tuning_sdk.errors import CloudError, InvalidSpecError, JobFailedError, QuotaError

CREATE = ("POST", "/pipelineJobs$")


@pytest.mark.parametrize("status", [None, 503, 504])
def test_a_lost_reply_makes_no_second_pipeline(rehearsal, tune, status):
    rehearsal.fail(*CREATE, status, after_handling=True)
    assert tune(succeeds).wait().state == "succeeded"
    assert len(rehearsal.calls(*CREATE)) == 2
    assert len(rehearsal.pipeline_jobs) == len(rehearsal.custom_jobs) == 1


@pytest.mark.parametrize("status", [429, 503, None])
def test_every_call_outlives_transient_errors(rehearsal, tune, status):
    for method, path in [
        CREATE,
        ("GET", "/pipelineJobs/"),
        ("POST", "/customJobs$"),
        ("GET", "/customJobs$"),
        ("GET", "/customJobs/"),
        ("POST", "models:upload"),
        ("GET", "/operations/"),
    ]:
        rehearsal.fail(method, path, status, "Quota exceeded for requests per minute.", times=2)
    assert tune(succeeds).wait().state == "succeeded"
    assert len(rehearsal.pipeline_jobs) == len(rehearsal.custom_jobs) == len(rehearsal.models) == 1


@pytest.mark.parametrize(
    ("status", "message", "kind", "match"),
    [
        (429, NO_QUOTA, QuotaError, "custom_model_training_cpus.*Ask for more"),
        (400, "You do not have permission to act as it.", InvalidSpecError, "act as it"),
        (403, "The API has not been used in this project.", CloudError, "has not been used.*API is enabled"),
    ],
)
def test_a_refusal_is_not_retried_and_resume_submits_again(rehearsal, tune, status, message, kind, match):
    rehearsal.fail(*CREATE, status, message)
    with pytest.raises(kind, match=match):
        tune(succeeds)
    assert len(rehearsal.calls(*CREATE)) == 1
    (job,) = tuning_sdk.list_jobs()
    assert job.state == "failed"
    assert job.resume().wait().state == "succeeded"


def test_a_submission_that_was_reported_failed_rents_nothing_though_it_arrived(rehearsal, tune, monkeypatch):
    monkeypatch.setattr(api, "PATIENCE_SECONDS", 0.1)
    rehearsal.pipelines = "held"
    rehearsal.fail(*CREATE, 503, after_handling=True)
    rehearsal.fail(*CREATE, 503, times=float("inf"))
    with pytest.raises(CloudError, match="503"):
        tune()
    rehearsal.release(*rehearsal.pipeline_jobs.values(), "launcher")
    with pytest.raises(JobFailedError, match="503"):
        tuning_sdk.list_jobs()[0].wait()
    assert rehearsal.custom_jobs == []


def test_fifty_submissions_at_once_get_fifty_ids(rehearsal, tune, monkeypatch):
    rehearsal.pipelines = "held"
    rehearsal.fail("GET", "quotaInfos", 403, times=float("inf"))
    with ThreadPoolExecutor(50) as pool:
        jobs = list(pool.map(lambda _: tune(machine_type="g2-standard-8"), range(50)))
    assert len({job.id for job in jobs}) == len({job.output_dir for job in jobs}) == len(rehearsal.pipeline_jobs) == 50


def test_a_pipeline_that_fails_before_its_step_gives_vertex_ais_reason(rehearsal, tune):
    rehearsal.pipelines = "held"
    job = tune()
    rehearsal.pipeline_jobs.popitem()[1].end(succeeded=False)
    with pytest.raises(JobFailedError, match="has no pipeline"):
        job.wait()
    job.resume()
    next(iter(rehearsal.pipeline_jobs.values())).end(succeeded=False)
    with pytest.raises(JobFailedError, match=r"The DAG failed.*console.cloud.google.com"):
        job.wait()


def test_a_token_server_that_is_out_of_reach_is_a_transient_error():
    unreachable = RefreshError("no route")
    unreachable.__cause__ = TransportError()
    assert api.unanswered(unreachable, "name").transient
    revoked = api.unanswered(RefreshError("invalid_grant"), "name")
    assert not revoked.transient
    assert "gcloud auth application-default login" in str(revoked)


def test_each_region_has_its_own_host_unless_an_endpoint_is_named():
    name = "projects/p/locations/europe-west4/models/m"
    assert api.CloudApi().url(name) == f"https://europe-west4-aiplatform.googleapis.com/v1/{name}"
    assert api.CloudApi().url("projects/p", "cloudquotas") == "https://cloudquotas.googleapis.com/v1/projects/p"
    assert (
        api.CloudApi(endpoint="private.example").url("projects/p", "cloudquotas").startswith("https://private.example/")
    )
