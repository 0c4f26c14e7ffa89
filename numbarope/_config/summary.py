"""How a config was read, as plain data for `numbarope info`."""

from pathlib import Path
from typing import Any

from numbarope._config.model import read_model
from numbarope._config.reading import layer_types


def describe_config(config: Path, interleaved: bool | None) -> list[dict[str, Any]]:
    """For each layer type: what was concluded, and the key or default behind each value."""
    layers = []
    for layer_type in layer_types(config):
        model = read_model(config, layer_type=layer_type, interleaved=interleaved)
        rotation = model.rotation
        layers.append(
            {
                "family": model.family,
                "layer_type": layer_type,
                "values": {
                    name: {"value": source.value, "origin": source.origin}
                    for name, source in model.sources.items()
                },
                "unread": list(model.unread),
                "warnings": [*model.doubts, *model.norm_doubts],
                "rotary": {
                    "dim": 2 * rotation.inv_freq.size,
                    "start": rotation.start,
                    "interleaved": rotation.interleaved,
                    "sections": rotation.sections,
                    "cycle_sections": rotation.cycle_sections,
                    "scale": rotation.scale,
                    "max_positions": rotation.max_positions,
                    "inv_freq": rotation.inv_freq.tolist(),
                },
            }
        )
    return layers
