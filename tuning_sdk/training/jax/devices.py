"""Finding the job's devices, on one host or on all the hosts of a slice."""

import math
import os
import re

import jax
from jax.sharding import AxisType, Mesh

from tuning_sdk.errors import JobFailedError
from tuning_sdk.pipeline.parameters import PipelineParameters

AXIS = "devices"


def connect(parameters: PipelineParameters) -> Mesh:
    """Join the job's other hosts and return all their devices. Nothing may have used JAX before."""
    # This service would take SIGTERM away from the training loop, which saves a checkpoint on it.
    jax.config.update("jax_enable_preemption_service", False)
    if parameters.dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")  # a TPU would round the factors to bfloat16
    if parameters.accelerator_type and os.environ.get("TUNING_SDK_CPU_STANDS_IN") != "1":
        devices = _tpu_devices(parameters)
    else:
        devices = _simulated_devices(parameters.device_count)
    if len(devices) != parameters.device_count:
        raise JobFailedError(
            f"The job was planned for {parameters.device_count} devices, but JAX sees {len(devices)}. "
            "Plan it for this machine, or start the worker on every host of the slice."
        )
    return jax.make_mesh((len(devices),), (AXIS,), (AxisType.Auto,), devices=devices)


def slice_hosts(machine_type: str, topology: str) -> int:
    """Count a slice's hosts. A machine type ends with the chips of one host, as ct5lp-hightpu-4t does."""
    chips_per_host = re.search(r"-(\d+)t$", machine_type)
    if not (chips_per_host and topology):
        return 1
    return math.prod(map(int, topology.split("x"))) // int(chips_per_host[1])


def _tpu_devices(parameters: PipelineParameters) -> list[jax.Device]:
    try:
        if slice_hosts(parameters.machine_type, parameters.tpu_topology) > 1:
            jax.distributed.initialize()
        return jax.devices("tpu")
    except (RuntimeError, ValueError) as error:
        raise JobFailedError(
            f'The job needs a TPU, but JAX finds none. On a TPU VM, run: pip install "jax[tpu]=={jax.__version__}", '
            f"and leave JAX_PLATFORMS unset. Elsewhere, run the job on Vertex AI. JAX says: {error}"
        ) from error


def _simulated_devices(count: int) -> list[jax.Device]:
    processes = int(os.environ.get("JAX_NUM_PROCESSES", "1"))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count // processes)
    if processes > 1:
        address = os.environ["JAX_COORDINATOR_ADDRESS"]
        jax.distributed.initialize(
            address,
            processes,
            int(os.environ["JAX_PROCESS_ID"]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    return jax.devices()
