"""What the file of an unknown family suggests, and only the model's code can settle."""

from collections.abc import Iterator

from numbarope._config.family import Layer
from numbarope._config.text_model import inner_models

_LAYER_HINTS = (
    *("sliding_window_pattern", "global_attn_every_n_layers", "full_attention_interval"),
    *("hybrid_override_pattern", "hybrid_layer_pattern", "layer_group_size", "full_attn_idxs"),
    *("attn_layer_indices", "attn_layer_period", "attn_type_list", "linear_attn_config"),
    *("cross_attention_layers", "block_configs", "block_types", "compress_ratios"),
)
_AXIS_HINTS = ("patch_size", "in_channels", "spatial_merge_size")
# A text model with these takes an image's patches itself, and not from a tower.
_IMAGE_HINTS = ("spatial_patch_size", "temporal_patch_size", "patch_size")


def about_layers(model: Layer) -> Iterator[str]:
    types = model.keys.get("layer_types", "layers_block_type")
    mixed = types and isinstance(types.value, list) and len(set(map(str, types.value))) > 1
    if entry := types if mixed else model.keys.get(*_LAYER_HINTS):
        yield f"{entry.origin} sets layers apart, and some may rotate otherwise or not at all."


def about_axes(model: Layer) -> Iterator[str]:
    if not model.keys.only("vocab_size") and (entry := model.keys.get(*_AXIS_HINTS)):
        yield f"{entry.origin} suggests several position axes, for which there is Rotary.axial."
    elif entry := model.keys.get(*_IMAGE_HINTS):
        yield (
            f"The family is unknown, and {entry.origin} suggests that it reads images, "
            "so some channels may follow an image's axes."
        )


def about_inner_models(model: Layer) -> Iterator[str]:
    if entry := next(inner_models(model.keys), None):
        yield f"If the text model is the one under {entry.origin}, pass that object as the config."
