"""Reads a Hugging Face model config the way the model does, without torch or transformers.

`files` loads the mapping, `entries` checks its values, `families` holds what the file leaves
unsaid and `layers` picks the keys that apply to one layer type. `rotation` and `model` read them,
with the help of `heads` and `rope_types`, and `scaling` holds the formulas.
"""

from numbarope._config.entries import ConfigWarning, Source
from numbarope._config.files import ConfigLike
from numbarope._config.layers import layer_types
from numbarope._config.model import Model, norm_options, read_model
from numbarope._config.rotation import Rotation, read_rotation
from numbarope._config.summary import describe_config

__all__ = [
    "ConfigLike",
    "ConfigWarning",
    "Model",
    "Rotation",
    "Source",
    "describe_config",
    "layer_types",
    "norm_options",
    "read_model",
    "read_rotation",
]
