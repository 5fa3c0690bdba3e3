"""A model's files, wherever they are: on the Hugging Face Hub, in a folder or in Cloud Storage."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from tuning_sdk import settings
from tuning_sdk.errors import ModelError
from tuning_sdk.storage import locate

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
# Weights as safetensors only, and no Python files: neither pickles nor remote code are ever run.
MODEL_FILE_PATTERNS = ("*.safetensors", "*.json", "*.jinja", "*.txt", "*.model")


class ModelFiles:
    """Fetches each file when it is first asked for. All of a Hub model's files come from one commit."""

    def __init__(
        self, reference: str | os.PathLike[str], revision: str | None = None, *, hub_only: bool = False
    ) -> None:
        """With `hub_only`, the name comes from a stranger: it never means a path, nor tells whether one exists."""
        if not isinstance(reference, str | os.PathLike):
            raise ModelError(
                f'The model should be a folder or a Hub id such as "Qwen/Qwen3-8B"; got {reference!r:.80}.'
            )
        text = os.fspath(reference)
        if hub_only and (not _HUB_ID.fullmatch(text) or ".." in text):
            raise ModelError(f'"{text}" is not a Hub id such as "Qwen/Qwen3-8B".')
        self.in_cloud = text.startswith("gs://")
        is_folder = not hub_only and os.path.isdir(os.path.expanduser(text))
        self.on_hub = not (self.in_cloud or is_folder)
        if self.on_hub and not hub_only and os.path.isfile(text):
            kind = "GGUF files are for inference only" if text.endswith(".gguf") else f"{text} is a file"
            raise ModelError(f"{kind}. Name the folder or the Hub id that has the model's config.json.")
        if self.on_hub and not (isinstance(reference, str) and _HUB_ID.fullmatch(text)):
            raise ModelError(f'"{text}" is neither a folder nor a Hub id such as "Qwen/Qwen3-8B".')
        self.reference = text if self.on_hub else locate(text).uri
        self._revision = revision or None
        self._hub_only = hub_only
        self.pinned = bool(revision)
        self._found: dict[str, Path | None] = {}

    def __repr__(self) -> str:
        return f"ModelFiles({self.reference!r})"

    @cached_property
    def revision(self) -> str | None:
        """The Hub commit, or `None` for a folder."""
        if not self.on_hub:
            return None
        return self._snapshot(self._revision).name

    def find(self, name: str) -> Path | None:
        """Return a local path of the file `name`, or `None` if the model has no such file."""
        if name not in self._found:
            if self.on_hub:
                path = self._snapshot(self.revision, name) / name
                self._found[name] = path if path.is_file() else None
            else:
                file = locate(self.reference) / name
                self._found[name] = file.fetch(self._cache / name) if file.is_file() else None
        return self._found[name]

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Return the object in a JSON file, or `None` if the model has no such file."""
        if (path := self.find(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{name} of {self.reference} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise ModelError(f"{name} of {self.reference} should hold a JSON object.")
        return content

    @cached_property
    def base(self) -> "ModelFiles | None":
        """The model that this one adapts, if these are the files of a peft adapter."""
        if self.find("config.json") or not (adapter := self.read_json("adapter_config.json")):
            return None
        if not isinstance(reference := adapter.get("base_model_name_or_path"), str):
            raise ModelError(f"adapter_config.json of {self.reference} should name a base_model_name_or_path.")
        return ModelFiles(reference, adapter.get("revision"), hub_only=self._hub_only)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The content of `config.json`; for an adapter, that of its base model."""
        if (config := (self.base or self).read_json("config.json")) is None:
            if not self.on_hub and self.find("job.json"):
                raise ModelError(
                    f"{self.reference} is a job's folder. Open it with get_tuned_model, or name its model/."
                )
            raise ModelError(
                f"{self.reference} has no config.json, so it is not a transformers model. If it is a GGUF export, "
                "which is for inference only, name the model that it was made from."
            )
        return config

    def folder(self) -> Path:
        """Return a local folder with all the files, weights included."""
        if not self.on_hub:
            return locate(self.reference).fetch(self._cache)
        return self._snapshot(self.revision, *MODEL_FILE_PATTERNS)

    def has_weights(self) -> bool:
        """Say whether there are safetensors weights, without downloading them."""
        if not self.on_hub:
            return any((locate(self.reference) / name).is_file() for name in _WEIGHT_FILES)
        from huggingface_hub import file_exists

        with self._hub_errors():
            return self._weights_cached() or any(
                file_exists(self.reference, name, revision=self.revision) for name in _WEIGHT_FILES
            )

    def _weights_cached(self) -> bool:
        snapshot = self._snapshot(self.revision)
        return any(snapshot.glob("*.safetensors"))

    @property
    def _cache(self) -> Path:
        return settings.home() / "cache" / "models" / hashlib.sha256(self.reference.encode()).hexdigest()[:32]

    def _snapshot(self, revision: str | None, *patterns: str) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        large_download = "*.safetensors" in patterns and not self._weights_cached()
        with self._hub_errors(), nullcontext() if large_download else disable_progress_bars():
            folder = snapshot_download(
                self.reference,
                revision=revision,
                allow_patterns=["config.json", "adapter_config.json", *patterns],
                ignore_patterns=["*/*", "consolidated*"],  # other runtimes' copies of the same weights
            )
        return Path(folder)

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.reference} is gated. Accept its licence at https://huggingface.co/{self.reference}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(
                f'There is no folder or Hub model "{self.reference}". Check the spelling; '
                "for a private model, run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f'{self.reference} has no revision "{self._revision}".') from error
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled) as error:
            raise ModelError(
                f"Can't get {self.reference} from the Hugging Face Hub. Check the name and the network, "
                f"or name a local folder. ({str(error).strip().splitlines()[0]})"
            ) from error
