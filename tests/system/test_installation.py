"""The package as users install it, used from outside the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.rehearsal.vertex import BUCKET, PROJECT

CHECKOUT = Path(__file__).parents[2]
DATA = CHECKOUT / "examples" / "home_train.jsonl"
SOURCES = ("tuning_sdk", "pipeline_templates", "setup.py", "pyproject.toml", "README.md")

pytestmark = pytest.mark.hub  # building and installing need the package index


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, source / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def environment(folder, requirement):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/python", "-m", "pip", "install", "-c", CHECKOUT / "constraints.txt", requirement)
    return folder / "bin"


def test_the_wheel_has_every_file_of_the_package_and_nothing_else(wheel):
    expected = {
        f"{target}/{path.relative_to(CHECKOUT / source)}"
        for source, target in (("tuning_sdk", "tuning_sdk"), ("pipeline_templates", "tuning_sdk/pipeline_templates"))
        for path in (CHECKOUT / source).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
    assert wheel.name.startswith(f"tuning_sdk-{metadata.version('tuning-sdk')}-")


@pytest.mark.slow
def test_the_core_install_plans_and_submits_without_torch(wheel, tiny_model, rehearsal, tmp_path):
    programs = environment(tmp_path / "core", wheel)
    program = f"""
import importlib.util, tuning_sdk
from google.auth.credentials import AnonymousCredentials
from tuning_sdk.language_models import ChatModel
assert importlib.util.find_spec("torch") is None
tuning_sdk.init(project={PROJECT!r}, staging_bucket={BUCKET!r}, credentials=AnonymousCredentials(),
                api_endpoint={rehearsal.url!r}, api_transport="rest")
job = ChatModel.from_pretrained({str(tiny_model())!r}).tune_model({str(DATA)!r}, accelerator_type="GPU", train_steps=2)
print(job.wait().state)
"""
    assert run(programs / "python", "-c", program, cwd=tmp_path) == "succeeded\n"


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(route, wheel, tiny_model, tmp_path):
    url = wheel.as_uri() if route == "wheel" else f"git+{CHECKOUT.as_uri().replace('///', '//localhost/', 1)}"
    command = environment(tmp_path / "mön env", f"tuning-sdk[train] @ {url}") / "tuning-sdk"
    job = json.loads(run(command, "tune", tiny_model(), DATA, "--train-steps", 30, "--json", cwd=tmp_path))
    assert job["state"] == "succeeded"
    assert run(command, "predict", job["id"], "Warm up the attic.", "--max-output-tokens", 8, cwd=tmp_path).strip()
    shutil.rmtree(tmp_path / "mön env")
