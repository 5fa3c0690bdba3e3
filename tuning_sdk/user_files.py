"""The YAML files in which users state machines, registry entries and sweeps."""

import os
from pathlib import Path
from typing import Any

from tuning_sdk.errors import InvalidRequestError, did_you_mean

FORMAT_VERSION = 1
_LIMIT_BYTES = 4 * 2**20


def file_version(name: str | os.PathLike[str]) -> tuple[Path, tuple[int, int]]:
    """Return a file's full path and a value that changes with its content: a key for caching what it holds."""
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise InvalidRequestError(f"There is no file {path}.")
    status = path.stat()
    if status.st_size > _LIMIT_BYTES:
        raise InvalidRequestError(f"{path} is over {_LIMIT_BYTES // 2**20} MiB, too large for a file of settings.")
    return path, (status.st_mtime_ns, status.st_size)


def load_yaml(path: Path, *, as_text: bool = False) -> Any:
    """Return a file's content. With `as_text`, values such as `no`, `010` and `1e-4` are left for pydantic to read."""
    import yaml

    class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            """Refuse a repeated name, of which PyYAML would silently keep the last: often a missing "-"."""
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} gives {key.value} twice")
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    if as_text:
        Loader.yaml_implicit_resolvers = {
            first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
            for first, resolvers in Loader.yaml_implicit_resolvers.items()
        }
    try:
        return yaml.load(path.read_bytes(), Loader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
            # Its repr shows the usual culprits, a tab or a no-break space.
            line = "".join(path.read_text("utf-8", "replace").split("\n")[mark.line : mark.line + 1])
            cause = f"{error.problem}, on line {mark.line + 1}: {line!r:.100}. Use plain spaces, never tabs."
        raise InvalidRequestError(f"Can't read {path} as YAML: {cause}") from None


def read_yaml(path: Path, section: str, optional: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the content of a file that has a list of mappings under `section`."""
    content = load_yaml(path)
    known = ("version", section, *optional)
    entries = content.get(section) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InvalidRequestError(
            f'{path} should be YAML with a list under "{section}:", each item starting "- name:".'
        )
    if str(content.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InvalidRequestError(
            f"{path} has version {content['version']}, and this release reads version {FORMAT_VERSION}."
        )
    if unknown := [str(key) for key in content if key not in known]:
        raise InvalidRequestError(f'{path}: unknown name "{unknown[0]}".{did_you_mean(unknown[0], known)}')
    return content
