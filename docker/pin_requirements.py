"""Write the worker's pins from the versions installed here, which are the ones that the tests ran against."""

from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

FOLDER = Path(__file__).parent.parent / "tuning_sdk/backends/vertex/requirements"
GROUPS = {
    "worker": ["torch", "transformers", "accelerate", "pydantic", "platformdirs", "psutil", "google-cloud-storage"],
    "jax": ["jax", "optax", "torchax"],
    "qlora": ["bitsandbytes"],
    "tensorboard": ["tensorboard"],
}
MACHINE = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
PART_OF_THE_IMAGE = ("nvidia-", "cuda-", "triton")


def closure(names: list[str]) -> set[str]:
    seen, waiting = set(), [(canonicalize_name(name), "") for name in names]
    while waiting:
        name, extra = item = waiting.pop()
        if item in seen or name.startswith(PART_OF_THE_IMAGE):
            continue
        seen.add(item)
        for needed in map(Requirement, metadata.requires(name) or []):
            if not needed.marker or needed.marker.evaluate(MACHINE | {"extra": extra}):
                waiting += [(canonicalize_name(needed.name), wanted) for wanted in ("", *needed.extras)]
    return {name for name, _ in seen}


if __name__ == "__main__":
    for group, names in GROUPS.items():
        packages = closure(names) - (set() if group == "worker" else closure(GROUPS["worker"]))
        pins = "".join(f"{name}=={metadata.version(name).partition('+')[0]}\n" for name in sorted(packages))
        (FOLDER / f"{group}.txt").write_text(f"# Written by docker/pin_requirements.py.\n{pins}")
    (libtpu,) = (line.partition(";")[0] for line in metadata.requires("jax") if line.startswith("libtpu"))
    (FOLDER / "tpu.txt").write_text(f"# Written by docker/pin_requirements.py.\n{libtpu}\n")
