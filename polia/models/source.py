"""What a model's own files hold and transformers drops on loading. A saved model gets it back."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

# Qwen3.5's multi-token prediction head, which vLLM drafts with. It is not trained here.
_UNLOADED_WEIGHTS = "mtp."


class Source(NamedTuple):
    config: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def of(cls, name: str | Path) -> "Source":
        """Empty for a model that came from no files."""
        if adapter := str(name) and _read(name, "adapter_config.json"):
            return cls.of(adapter["base_model_name_or_path"])
        if not str(name) or not (config := _read(name, CONFIG_NAME)):
            return cls({}, {})
        index = _read(name, SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {_UNLOADED_WEIGHTS: SAFE_WEIGHTS_NAME})
        weights: dict[str, Tensor] = {}
        for path in filter(
            None, {_find(name, file) for key, file in index.items() if key.startswith(_UNLOADED_WEIGHTS)}
        ):
            with safe_open(path, "pt") as stored:
                keys = filter(lambda key: key.startswith(_UNLOADED_WEIGHTS), stored.keys())
                weights |= {key: stored.get_tensor(key).clone() for key in keys}
        return cls(config, weights)

    def complete_config(self, folder: Path) -> None:
        """transformers 5 renames the rotary settings, and 4 would take its defaults in their place."""
        saved = json.loads((folder / CONFIG_NAME).read_text(encoding="utf-8"))
        _fill(saved, {key: value for key, value in self.config.items() if key != "quantization_config"})
        if "text_config" not in self.config:  # it was flat, but transformers 4 reads the nested one if there is one
            rotary = {key: value for key, value in self.config.items() if key in ("rope_theta", "rope_scaling")}
            _fill(saved.get("text_config", {}), rotary)
        (folder / CONFIG_NAME).write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _fill(saved: dict[str, Any], own: dict[str, Any]) -> None:
    for key, value in own.items():
        if key not in saved:
            saved[key] = saved.get("dtype", value) if key == "torch_dtype" else value
        elif isinstance(value, dict) and key.endswith("_config") and isinstance(saved[key], dict):
            _fill(saved[key], value)


def _find(name: str | Path, file: str) -> str | None:
    try:
        return cached_file(str(Path(name).expanduser()), file, local_files_only=True)
    except (OSError, ValueError):
        return None


def _read(name: str | Path, file: str) -> dict[str, Any]:
    path = _find(name, file)
    return json.loads(Path(path).read_text(encoding="utf-8")) if path else {}
