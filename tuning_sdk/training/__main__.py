"""`python -m tuning_sdk.training PARAMETERS_JSON`: the worker, once on each of a job's machines."""

import logging
import os
import sys

from tuning_sdk.training.environment import restart_with_defaults


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m tuning_sdk.training PARAMETERS_JSON")
    restart_with_defaults()
    from tuning_sdk.pipeline.parameters import PipelineParameters
    from tuning_sdk.training.worker import run_worker

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tuning_sdk").setLevel(logging.INFO)
    code = run_worker(PipelineParameters.model_validate_json(sys.argv[1]))
    sys.stdout.flush()
    sys.stderr.flush()
    # An ordinary exit waits for collectives that a failed peer will never join, and spends a second on teardown.
    os._exit(code)


if __name__ == "__main__":
    main()
