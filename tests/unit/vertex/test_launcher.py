"""The pipeline's step, against CustomJobs that follow a script."""

import json

import pytest

import tuning_sdk
from tests.rehearsal.machines import NO_QUOTA, STOCK_OUT, fails, hangs, succeeds, timestamp
from tests.rehearsal.server import wait_for
from tuning_sdk.backends.vertex import launcher
from tuning_sdk.backends.vertex.ledger import Ledger
from tuning_sdk.errors import (
    CostLimitError,
    InvalidSpecError,
    JobCancelledError,
    JobFailedError,
    NotFoundError,
    OutOfMemoryError,
    QuotaError,
    StockOutError,
)
from tuning_sdk.language_models import TextGenerationModel, TuningEvaluationSpec, TuningOptions

CREATE = ("POST", "/customJobs$")
# At these prices an L4 costs a tenth of a cent a second, and the fallback twice that.
PRICED = {"usd_per_hour": 3.6, "timeout_seconds": 100_000}
DEARER = {"machine_type": "g2-standard-24", "accelerator_count": 2, "device_count": 2, "usd_per_hour": 7.2}


@pytest.fixture
def two_machines(tune):
    def submit(*script, fallbacks=(DEARER,), **arguments):
        overrides = PRICED | {"fallbacks": json.dumps(fallbacks)}
        return tune(*script, machine_type="g2-standard-8", pipeline_parameters=overrides, **arguments)

    return submit


@pytest.fixture(autouse=True)
def no_job_outlives_its_test(rehearsal):
    yield
    assert rehearsal.live_jobs == []


def machine_types(rehearsal):
    return [job.machine["machineType"] for job in rehearsal.custom_jobs]


@pytest.mark.parametrize("accelerator_type", ["GPU", "TPU"])
@pytest.mark.parametrize("message", [STOCK_OUT, NO_QUOTA], ids=["stock-out", "quota"])
def test_a_shortage_moves_the_job_to_the_next_planned_machine(rehearsal, tune, accelerator_type, message):
    job = tune(fails(message), succeeds, accelerator_type=accelerator_type).wait()
    first, second = rehearsal.custom_jobs
    planned = json.loads(job.record.parameters.fallbacks)[0]
    assert first.machine != second.machine
    assert {name: second.parameters[name] for name in planned} == planned
    assert second.parameters["accelerator_type"] == accelerator_type
    assert "/us-central1/" in second.resource["name"]
    assert first.resource["endTime"] <= second.resource["createTime"]


def test_a_quota_error_from_the_create_call_moves_on_too(rehearsal, two_machines):
    rehearsal.fail(*CREATE, 429, NO_QUOTA)
    assert two_machines(succeeds).wait().state == "succeeded"
    assert machine_types(rehearsal) == ["g2-standard-24"]


@pytest.mark.parametrize(
    ("message", "kind", "match", "attempts"),
    [
        (STOCK_OUT, StockOutError, r"(?s)g2-standard-8.*Try again later.*g2-standard-24", 2),
        (NO_QUOTA, QuotaError, "custom_model_training_cpus.*Ask for more", 2),
        ("The replica workerpool0-0 ran out of memory.", OutOfMemoryError, "more RAM", 1),
        ("The replica workerpool0-0 exited with a non-zero status of 139.", JobFailedError, "139.*Logs: https", 1),
    ],
)
def test_each_failure_has_its_own_error_and_next_action(rehearsal, two_machines, message, kind, match, attempts):
    with pytest.raises(kind, match=match) as caught:
        two_machines(fails(message), fails(message)).wait()
    assert type(caught.value) is kind
    assert len(rehearsal.custom_jobs) == attempts
    assert rehearsal.models == {}


def test_a_machine_pair_that_vertex_ai_rejects_is_a_bad_spec(two_machines):
    with pytest.raises(InvalidSpecError, match="not supported for machine type"):
        two_machines(fails(STOCK_OUT), fallbacks=[DEARER | {"accelerator_count": 4}]).wait()


def test_a_pipeline_account_without_rights_is_told_so(rehearsal, tune):
    rehearsal.fail(*CREATE, 403, "Permission aiplatform.customJobs.create denied.")
    with pytest.raises(JobFailedError, match=r"customJobs.create denied.*roles"):
        tune().wait()


def test_an_error_that_is_filled_in_late_is_waited_for(rehearsal, two_machines):
    def explains_itself_later(job):
        job.end("FAILED")
        wait_for(lambda: len(rehearsal.calls("GET", r"/customJobs/\d")) > 2)
        job.end("FAILED", STOCK_OUT)

    assert two_machines(explains_itself_later, succeeds).wait().state == "succeeded"


@pytest.mark.parametrize(("state", "kind"), [("QUEUED", QuotaError), ("PENDING", StockOutError)])
def test_waiting_is_bounded_and_the_next_machine_starts_only_after_the_first_has_stopped(
    rehearsal, two_machines, monkeypatch, state, kind
):
    monkeypatch.setattr(launcher, "QUEUE_SECONDS", 0.2)
    with pytest.raises(kind, match="waited"):
        two_machines(hangs(state, stopping_seconds=0.4), hangs(state)).wait()
    assert [job.state for job in rehearsal.custom_jobs] == ["CANCELLED", "CANCELLED"]


def test_a_flex_start_job_that_never_got_its_machine_moves_on(rehearsal, tune):
    tune(lambda job: job.end("EXPIRED"), succeeds, strategy="flex_start").wait()
    assert [job.spec["scheduling"]["strategy"] for job in rehearsal.custom_jobs] == ["FLEX_START"] * 2


@pytest.mark.parametrize("status", [None, 503])
def test_a_lost_reply_makes_no_second_custom_job(rehearsal, tune, status):
    rehearsal.fail(*CREATE, status, after_handling=True)
    assert tune(succeeds).wait().state == "succeeded"
    assert len(rehearsal.calls(*CREATE)) == 1


def test_a_preempted_job_starts_again_while_it_makes_progress(rehearsal, two_machines):
    steps = (10, 20, 30, 30, 30)
    two_machines(*(fails(STOCK_OUT, after_seconds=1, at_step=step) for step in steps), succeeds, strategy="spot").wait()
    assert machine_types(rehearsal) == ["g2-standard-8"] * 5 + ["g2-standard-24"]


def timeouts(rehearsal):
    return [job.timeout_seconds for job in rehearsal.custom_jobs]


def test_a_fallback_gets_what_is_left_of_the_cost_limit_at_its_own_price(rehearsal, two_machines):
    two_machines(fails(STOCK_OUT, after_seconds=4000), succeeds, max_cost_usd=10).wait()
    assert timeouts(rehearsal) == pytest.approx([10_000, 3000], abs=1)


def test_no_fallback_starts_that_the_limit_cannot_pay_for(rehearsal, two_machines):
    with pytest.raises(StockOutError, match=r"used \$9.99 of its limit of \$10.00"):
        two_machines(fails(STOCK_OUT, after_seconds=9990), max_cost_usd=10).wait()
    assert len(rehearsal.custom_jobs) == 1


def test_a_fallback_with_no_price_is_not_rented_under_a_limit(rehearsal, two_machines):
    with pytest.raises(StockOutError, match="no price"):
        two_machines(fails(STOCK_OUT), fallbacks=[DEARER | {"usd_per_hour": 0}], max_cost_usd=10).wait()


def test_the_limit_stops_a_stuck_job_and_counts_every_run(rehearsal, two_machines):
    job = two_machines(hangs(since_seconds=3000), hangs(since_seconds=6999.7), succeeds, max_cost_usd=10)
    wait_for(lambda: rehearsal.custom_jobs and rehearsal.custom_jobs[0].started_at)
    job.cancel()
    with pytest.raises(CostLimitError, match=r"resume\(max_cost_usd"):
        job.resume().wait()
    with pytest.raises(CostLimitError):
        job.resume().wait()
    assert job.resume(max_cost_usd=12).wait().state == "succeeded"
    assert timeouts(rehearsal) == pytest.approx([10_000, 7000, 2000], abs=5)


def test_time_in_the_queue_is_not_counted(rehearsal, two_machines):
    def waits_a_day(job):
        job.resource.update(createTime=timestamp(-86_400), startTime=timestamp(-86_400))
        wait_for(lambda: rehearsal.calls("GET", r"/customJobs/\d"))
        job.end("FAILED", STOCK_OUT)

    two_machines(waits_a_day, succeeds, max_cost_usd=10).wait()
    assert timeouts(rehearsal) == [10_000, 5000]


def test_a_job_that_the_list_does_not_show_yet_is_still_waited_for(rehearsal, two_machines, monkeypatch):
    monkeypatch.setattr(launcher, "QUEUE_SECONDS", 0.2)
    rehearsal.route("GET", ".*/customJobs", lambda request: {})
    two_machines(hangs("PENDING", stopping_seconds=0.4), succeeds).wait()
    first, second = rehearsal.custom_jobs
    assert first.resource["endTime"] <= second.resource["createTime"]


def test_a_job_on_a_reservation_rents_no_other_machine(rehearsal, two_machines):
    options = TuningOptions(reservation="projects/p/zones/us-central1-a/reservations/ours")
    with pytest.raises(StockOutError):
        two_machines(fails(STOCK_OUT), options=options).wait()
    assert len(rehearsal.custom_jobs) == 1


def test_a_job_that_runs_into_its_timeout_says_so(tune):
    with pytest.raises(JobFailedError, match="timeout of 600 s"):
        tune(hangs(since_seconds=599.9), pipeline_parameters={"timeout_seconds": 600}).wait()


def test_a_job_cancelled_before_its_pipeline_starts_rents_nothing(rehearsal, tune):
    rehearsal.pipelines = "held"
    job = tune()
    job.cancel()
    assert job.state == "cancelled"
    assert rehearsal.custom_jobs == []


@pytest.mark.parametrize("state", ["QUEUED", "PENDING", "RUNNING"])
def test_cancel_returns_once_the_pipeline_and_the_custom_job_have_stopped(rehearsal, tune, state):
    job = tune(hangs(state, stopping_seconds=0.3))
    wait_for(lambda: rehearsal.custom_jobs and rehearsal.custom_jobs[0].state == state)
    rehearsal.fail("POST", ":cancel", 503, times=2)
    tuning_sdk.get_job(job.id).cancel()
    assert [run.state for run in (*rehearsal.pipeline_jobs.values(), *rehearsal.custom_jobs)] == ["CANCELLED"] * 2
    assert job.state == "cancelled"


def test_a_cancel_while_the_custom_job_is_being_created_stops_it(rehearsal, tune, monkeypatch):
    create, submitted = launcher.CustomJobs.create, []

    def slowly(jobs, body):
        submitted.append(body)
        wait_for(lambda: rehearsal.calls("GET", "/customJobs$"))  # the client has looked, and found nothing to stop
        return create(jobs, body)

    monkeypatch.setattr(launcher.CustomJobs, "create", slowly)
    job = tune(hangs())
    wait_for(lambda: submitted)
    job.cancel()
    assert [custom_job.state for custom_job in rehearsal.custom_jobs] == ["CANCELLED"]


def test_a_cancel_between_two_machines_starts_no_second(rehearsal, two_machines, monkeypatch):
    monkeypatch.setattr(launcher, "QUEUE_SECONDS", 0)
    job = two_machines(hangs("PENDING", stopping_seconds=1.5))
    wait_for(lambda: rehearsal.custom_jobs and rehearsal.custom_jobs[0].cancelled)
    job.cancel()
    assert len(rehearsal.custom_jobs) == 1


def test_a_cancel_during_registration_keeps_the_model(rehearsal, tune):
    rehearsal.fail("POST", "models:upload", 503, times=8)
    job = tune(succeeds)
    wait_for(lambda: rehearsal.calls("POST", "models:upload"))
    job.cancel()
    assert job.state == "succeeded"


def test_a_cancel_spares_other_jobs(rehearsal, tune):
    ours, theirs = tune(hangs()), tune(hangs())
    wait_for(lambda: len(rehearsal.live_jobs) == 2)
    ours.cancel()
    assert [job.parameters["job_id"] for job in rehearsal.live_jobs] == [theirs.id]
    theirs.cancel()


def test_a_custom_job_cancelled_in_the_console_cancels_the_job(rehearsal, two_machines):
    with pytest.raises(JobCancelledError):
        two_machines(lambda job: job.end("CANCELLED")).wait()
    assert len(rehearsal.custom_jobs) == 1


def test_a_launcher_that_fails_stops_its_custom_job(rehearsal, tune):
    rehearsal.fail("GET", r"/customJobs/\d", 403)
    tune(hangs())
    wait_for(lambda: not any(run.alive for run in rehearsal.pipeline_jobs.values()))
    assert [job.state for job in rehearsal.custom_jobs] == ["CANCELLED"]


def test_a_restarted_launcher_goes_on_with_its_custom_job(rehearsal, tune, tmp_path):
    finish = []
    rehearsal.pipelines = "held"
    job = tune(lambda custom_job: custom_job.hold(lambda: finish) and succeeds(custom_job))
    first = launcher.Launcher(job.record.parameters, tmp_path / "resources")
    first._start(job.record.parameters, 0)
    first._ledger.write(job.folder)
    rehearsal.release(*rehearsal.pipeline_jobs.values(), "launcher")
    finish.append(wait_for(lambda: rehearsal.calls("GET", r"/customJobs/\d")))
    assert job.wait().state == "succeeded"
    (custom_job,) = rehearsal.custom_jobs
    (link,) = json.loads((tmp_path / "resources").read_text())["resources"]
    assert link == {"resourceType": "CustomJob", "resourceUri": f"{rehearsal.url}/v1/{custom_job.resource['name']}"}


def test_the_key_account_network_and_tensorboard_reach_the_custom_job(rehearsal, tune):
    key = "projects/rehearsal/locations/us-central1/keyRings/ring/cryptoKeys/key"
    account, network = "tuner@rehearsal.iam.gserviceaccount.com", "projects/12/global/networks/private"
    tuning_sdk.init(encryption_spec_key_name=key, service_account=account)
    evaluation = TuningEvaluationSpec(tensorboard="77")
    job = tune(succeeds, tuning_evaluation_spec=evaluation, options=TuningOptions(network=network)).wait()
    (pipeline,), (custom_job,), (model,) = (
        rehearsal.pipeline_jobs.values(),
        rehearsal.custom_jobs,
        rehearsal.models.values(),
    )
    assert [r["encryptionSpec"]["kmsKeyName"] for r in (pipeline.resource, custom_job.resource, model)] == [key] * 3
    assert [(r["serviceAccount"], r["network"]) for r in (pipeline.resource, custom_job.spec)] == [
        (account, network)
    ] * 2
    assert custom_job.spec["tensorboard"] == "projects/rehearsal/locations/us-central1/tensorboards/77"
    assert f"{custom_job.spec['baseOutputDirectory']['outputUriPrefix']}/logs" == job.folder.tensorboard.uri


def test_a_secret_that_the_job_cannot_read_fails_before_a_machine_is_rented(rehearsal, tune):
    rehearsal.fail("GET", ":access", 403, "Permission secretmanager.versions.access denied.", times=2)
    with pytest.raises(JobFailedError, match="secretmanager"):
        tune(options=TuningOptions(hf_token_secret="projects/rehearsal/secrets/hf")).wait()
    assert rehearsal.custom_jobs == []


def test_tuned_models_are_found_in_whichever_region_they_were_registered(rehearsal, tune, paper_model):
    jobs = [tune(succeeds).wait() for _ in range(3)]
    far = tune(succeeds, tuned_model_location="europe-west4", model_display_name="Far away").wait()
    names = tune.model.list_tuned_model_names()
    assert names[0] == f"projects/rehearsal/locations/europe-west4/models/{far.id}"
    assert [name.rpartition("/")[2] for name in names[1:]] == [job.id for job in reversed(jobs)]
    assert rehearsal.models[names[0]]["displayName"] == "Far away"
    assert TextGenerationModel.get_tuned_model(names[0]).files.reference == far.folder.model.uri
    assert TextGenerationModel.from_pretrained(paper_model()).list_tuned_model_names() == []
    with pytest.raises(NotFoundError, match="list_tuned_model_names"):
        TextGenerationModel.get_tuned_model(names[0] + "0")


def test_a_model_that_could_not_be_registered_is_kept_and_the_user_told(rehearsal, tune, caplog):
    rehearsal.fail("POST", "models:upload", 403, "Permission aiplatform.models.upload denied.")
    job = tune(succeeds).wait()
    assert job.state == "succeeded"
    assert Ledger.read(job.folder).model_name is None
    assert "not in the Model Registry" in caplog.text
