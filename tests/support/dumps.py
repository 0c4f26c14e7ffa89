"""RoPE and RMSNorm as other people write them, sharing no code with numbarope, and random draws."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def randn(*shape, dtype="float32", size=1.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * size).astype(DTYPES[dtype])


def weights(*shape, dtype="float32"):
    return np.random.default_rng(1).uniform(0.5, 1.5, shape).astype(DTYPES[dtype])


def arranged(heads, layout):
    """`(B, S, H, D)` in another layout. A layout without `b` takes the first sequence."""
    source = "bshd" if "b" in layout else "shd"
    return (heads if "b" in layout else heads[0]).transpose([source.index(a) for a in layout])


@dataclass
class Rope:
    dim: int
    base: float = 10000.0
    interleaved: bool = False
    start: int = 0
    offset: int = 0
    inverse: bool = False
    scale: float = 1.0
    scaling: str | None = None
    factor: float = 8.0
    float32_angles: bool = True
    stepwise: bool = True

    @property
    def inv_freq(self):
        number = np.float32 if self.float32_angles else np.float64
        index = np.arange(self.dim // 2, dtype=number)
        # NumPy's float32 power depends on the CPU in its last bit, and the dumps should not.
        exponents = (2 * index / number(self.dim)).astype(np.float64)
        plain = 1 / (float(number(self.base)) ** exponents).astype(number)
        laps = 8192 * plain / (2 * np.pi)  # Over the original context.
        if self.scaling == "llama3":
            slowed = np.clip((4 - laps) / 3, 0, 1)
        elif self.scaling == "yarn":
            slowed = np.clip(np.log(32 / laps) / np.log(number(32)), 0, 1)
        else:
            slowed = {"linear": 1, None: 0}[self.scaling]
        return plain * (1 - slowed) + plain / number(self.factor) * slowed

    def __call__(self, x, positions=None, dtype=None):
        """`x` is `(B, S, H, D)`."""
        dtype = dtype or x.dtype
        work = dtype if self.stepwise else np.float32
        positions = np.arange(x.shape[1]) if positions is None else np.asarray(positions)
        angle = (positions + self.offset).astype(self.inv_freq.dtype)[
            ..., None, None
        ] * self.inv_freq
        cos = (np.cos(angle) * self.scale).astype(work)
        sin = (np.sin(angle) * (-self.scale if self.inverse else self.scale)).astype(work)
        rotated = self.start + np.arange(self.dim)
        first, second = (rotated[::2], rotated[1::2]) if self.interleaved else np.split(rotated, 2)
        y = x.astype(work)
        a, b = y[..., first], y[..., second]
        y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
        return y.astype(dtype)


@dataclass
class Norm:
    eps: float = 1e-6
    weight_offset: float = 0.0
    round_before_weight: bool = False
    subtracts_mean: bool = False
    across_heads: bool = False

    def unrounded(self, x, weight):
        values = x.astype(np.float32)
        axes = (-2, -1) if self.across_heads else -1
        if self.subtracts_mean:
            values = values - values.mean(axes, keepdims=True)
        values = values * (
            1 / np.sqrt((values**2).mean(axes, keepdims=True) + np.float32(self.eps))
        )
        if self.round_before_weight:
            values = values.astype(x.dtype).astype(np.float32)
        if weight is None:
            return values
        gain = np.float32(self.weight_offset) + weight.astype(np.float32)
        return values * gain.reshape(-1, x.shape[-1])

    def __call__(self, x, weight):
        return self.unrounded(x, weight).astype(x.dtype)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def draw_rope(rng, head_dim):
    dim = pick(rng, head_dim, head_dim, head_dim // 4 * 2, max(head_dim // 8 * 2, 8))
    unusual = float(f"{10 ** rng.uniform(2, 7):.{rng.integers(2, 8)}g}")
    scaling = pick(rng, None, None, None, None, "llama3", "yarn", "linear")
    factor = pick(rng, 2.0, 4.0, 8.0, 32.0)
    long = int(10 ** rng.uniform(3, 6))
    return Rope(
        dim=dim,
        base=pick(rng, 1e4, 5e5, 1e6, unusual, unusual),
        interleaved=pick(rng, False, True),
        start=pick(rng, 0, 0, head_dim - dim, int(rng.integers(head_dim - dim + 1))),
        offset=pick(rng, 0, 1, int(rng.integers(-200, 4096)), long, long),
        inverse=pick(rng, False, False, True),
        scale=0.1 * np.log(factor) + 1 if scaling == "yarn" else pick(rng, *[1.0] * 7, 0.8),
        scaling=scaling,
        factor=factor,
        float32_angles=pick(rng, False, True),
        stepwise=pick(rng, False, True),
    )


def draw_norm(rng):
    return Norm(
        eps=pick(rng, 1e-5, 1e-6, 1e-6, float(f"{10 ** rng.uniform(-7, -3):.2g}")),
        weight_offset=pick(rng, 0.0, 1.0),
        round_before_weight=pick(rng, False, True),
        subtracts_mean=pick(rng, False, False, True),
        across_heads=pick(rng, False, False, True),
    )
