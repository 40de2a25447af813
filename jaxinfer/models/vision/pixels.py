"""The settings in preprocessor_config.json that every family has."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from jaxinfer.errors import ModelError
from jaxinfer.models.settings import Settings


@dataclass(frozen=True)
class PixelSettings:
    resample: Image.Resampling
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def read(
        cls,
        settings: Settings,
        default_resample: Image.Resampling,
        default_mean: Any = 0.5,
        default_deviation: Any = 0.5,
    ) -> "PixelSettings":
        normalizes = settings.flag("do_normalize", True)
        return cls(
            resample=settings.choice("resample", tuple(Image.Resampling), default_resample),
            scale=settings.number("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1,
            mean=_by_channel(settings, "image_mean", default_mean) if normalizes else (0,),
            deviation=_by_channel(settings, "image_std", default_deviation) if normalizes else (1,),
        )

    def normalized(self, image: Image.Image) -> Any:
        """Returns float32 [height, width, 3]."""
        scaled = np.asarray(image, np.float32) * np.float32(self.scale)
        return (scaled - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)


def _by_channel(settings: Settings, key: str, default: Any) -> tuple[float, ...]:
    stated = settings.get(key, default)
    values = stated if isinstance(stated, list) else [stated]
    if len(values) not in (1, 3) or not all(type(value) in (int, float) for value in values):
        raise ModelError(f"the preprocessor's {key} must be one or three numbers, not {stated!r:.80}")
    return tuple(values)
