"""Count the model types of Liger-Kernel that `numbarope.torch.patch` accepts.

    pip download --no-deps liger-kernel -d scratch
    python scripts/count_patchable.py scratch/liger_kernel-*.whl

The list is read from the wheel's source, which is not run. Each model is built on `meta` from
transformers' default config, so nothing more is downloaded.
"""

import argparse
import ast
import zipfile
from pathlib import Path
from typing import Any

import torch
import transformers

from numbarope.torch import patch

SOURCE = "liger_kernel/transformers/monkey_patch.py"
TABLE = "MODEL_TYPE_TO_APPLY_LIGER_FN"
# transformers can't build these from its defaults alone.
MISSING_DEFAULTS = {
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}


def model_types(wheel: Path) -> list[str]:
    for statement in ast.parse(zipfile.Path(wheel, SOURCE).read_bytes()).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Dict(keys)) if name == TABLE:
                return [ast.literal_eval(key) for key in keys if key]
    raise ValueError(f"{SOURCE} has no {TABLE}")


def build(model_type: str) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **MISSING_DEFAULTS.get(model_type, {}))
    has_base_model = type(config) in transformers.MODEL_MAPPING
    with torch.device("meta"):
        if has_base_model:
            return transformers.AutoModel.from_config(config)
        return getattr(transformers, type(config).__name__.replace("Config", "Model"))(config)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheel", type=Path, help="a wheel of Liger-Kernel")
    wheel = parser.parse_args().wheel
    try:
        names = model_types(wheel)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"can't read the model types from {wheel}: {error}")
    transformers.logging.set_verbosity_error()

    accepted = 0
    for name in names:
        try:
            print(f"{name}: {patch(build(name))}")
            accepted += 1
        except Exception as error:
            print(f"{name}: NOT ACCEPTED, {type(error).__name__}: {error}")
    print(f"\n{accepted} of {len(names)} model types in {wheel.name} are accepted")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
