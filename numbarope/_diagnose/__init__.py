"""Names the convention that makes one saved array from another, using only the reference.

`dump` reads the axes and `search` tries each reading. `rope` fits a rotation from the `angles`,
`axes` and `offsets` in the data, and `norm` fits a norm with `eps` and `rounding`. `convention`
holds the test that every fit must pass. `model` and `parameters` compare a fit with a config, and
`words` and `call` make the `report`.
"""

from numbarope._diagnose.entry import OPS, diagnose
from numbarope._diagnose.files import read_array
from numbarope._diagnose.report import Diagnosis

__all__ = ["OPS", "Diagnosis", "diagnose", "read_array"]
