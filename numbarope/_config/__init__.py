"""Reads a Hugging Face model config the way the model does, without torch or transformers.

`reading` takes the steps in order. `files` loads the mapping, `text_model` finds the text model in
it, `layers` picks the keys that apply to one layer, and `rotation` reads them, with the help of
`heads`, `axes`, `rope_types` and the formulas in `scaling`. `entries` checks each value and notes
that it was asked for, so that `unread` can name the keys that were not. `hints` has the doubts
about a family that is not known, and `norms` does for the norm what these do for the rotation.

What a file leaves unsaid is in `table`, with one row for each family, and in `traits`.
"""

from numbarope._config.entries import ConfigWarning, Source
from numbarope._config.files import ConfigLike
from numbarope._config.model import Model, read_model
from numbarope._config.norms import norm_options
from numbarope._config.reading import layer_types, read_rotation
from numbarope._config.rotation import Rotation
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
