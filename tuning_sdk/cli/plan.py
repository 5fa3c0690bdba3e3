"""`tuning-sdk plan`."""

from typing import Any

import click

from tuning_sdk.cli.options import cloud_options, request_arguments, request_options, training_data_argument
from tuning_sdk.cli.output import json_option, print_json, print_report
from tuning_sdk.language_models import TextGenerationModel
from tuning_sdk.reports.plan import plan_report


@click.command()
@click.argument("model")
@training_data_argument
@json_option
@click.option("--rejected", is_flag=True, help="Also say why each other machine lost.")
@request_options
@cloud_options
def command(model: str, training_data: str | None, as_json: bool, rejected: bool, **values: Any) -> None:
    """Show which machine fits a job, its cost and why. Starts nothing.

    MODEL is a Hub id or a folder. Without DATA, give --max-context-length.
    """
    arguments = request_arguments(values)
    plan = TextGenerationModel.from_pretrained(model).plan_tuning(training_data, **arguments)
    if as_json:
        print_json(plan)
    else:
        print_report(plan_report(plan, rejected=rejected))
