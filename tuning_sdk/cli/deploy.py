"""`tuning-sdk deploy`."""

import json
from typing import Any

import click

from tuning_sdk.cli.deployments import show_deployment
from tuning_sdk.cli.options import cloud_options, model_options, open_model
from tuning_sdk.cli.output import json_option
from tuning_sdk.deployment import DeploymentRequest


def _device_map(_context: click.Context, _option: click.Parameter, text: str | None) -> Any:
    try:
        return text if text in (None, "auto") else json.loads(text)
    except ValueError:
        raise click.BadParameter("""should be auto, or JSON such as 0, [[0,1],[2,3]] or '{"host":[[0]]}'.""") from None


@click.command()
@click.argument("model")
@model_options(DeploymentRequest, exclude=("location", "hostfile", "device_map"))
@click.option("--hostfile", metavar="FILE", help=DeploymentRequest.model_fields["hostfile"].description)
@click.option("--device-map", callback=_device_map, help=DeploymentRequest.model_fields["device_map"].description)
@cloud_options
@json_option
def command(model: str, as_json: bool, **arguments: Any) -> None:
    """Serve MODEL, a Hub id, a folder or a job, behind an OpenAI-compatible address until it is removed.

    It runs on this machine, even with --project. --backend vertex makes an endpoint, which bills by the hour.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    show_deployment(open_model(model).deploy(**given), as_json)
