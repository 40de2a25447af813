"""The formats of quantized weights. The options, the rounding and every route's kernels follow from this table."""

from dataclasses import dataclass, field, replace
from typing import Literal

Element = Literal["int8", "int4", "e4m3", "e2m1"]
Scale = Literal["float16", "uint8", "e4m3", "e8m0"]

_SPAN = 64  # inputs that a kernel takes at a time


@dataclass(frozen=True)
class Format:
    """A weight format, such as int4: its element type, group size and type of scale."""

    name: str
    element: Element
    group: int  # consecutive inputs that share a scale
    scale: Scale
    # The scales that rounding tries, as multiples of the one that just covers the group. A smaller one clips the
    # largest weights to serve the rest better. A larger one moves a float format's uneven steps.
    trials: tuple[float, ...] = field(default=(1,), repr=False)

    @property
    def layout(self) -> str:
        """The name of the exact layout, which tells formats of one name apart in checkpoints and kernels."""
        return f"{self.element}/{self.group}/{self.scale}"

    @property
    def bits(self) -> int:
        return {"int4": 4, "e2m1": 4, "int8": 8, "e4m3": 8}[self.element]

    @property
    def has_zeros(self) -> bool:
        return self.element == "int4"

    def padded(self, inputs: int) -> int:
        return inputs + -inputs % max(self.group, _SPAN)

    def arrays(self, outputs: int, inputs: int) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each array of a `Quantized`."""
        groups = self.padded(inputs) // self.group
        return {
            "codes": ((outputs, self.padded(inputs) * self.bits // 8), "uint8"),
            "scales": ((groups, outputs), "float16" if self.scale == "float16" else "uint8"),
            "row_scales": ((outputs,), "float32"),
            **({"zeros": ((-(-groups // 2), outputs), "uint8")} if self.has_zeros else {}),
        }


_OWN = (
    INT8 := Format("int8", "int8", 64, "float16", (1 + 2**-11,)),  # so that rounding the scale clips nothing
    INT4 := Format("int4", "int4", 32, "uint8", (0.74, 0.82, 0.87, 0.9, 0.93, 0.96, 0.99, 1.02, 1.05)),
    Format("fp8", "e4m3", 64, "float16", (1, 1.15, 1.32, 1.52, 1.74)),
    MXFP4 := Format("mxfp4", "e2m1", 32, "e8m0", (0.7, 1.4)),
    NVFP4 := Format("nvfp4", "e2m1", 16, "e4m3", (0.84, 0.92, 1, 1.09, 1.19, 1.37, 1.5)),
)
FORMATS = {one.name: one for one in _OWN} | {"fp4": NVFP4}  # by the value of `quant`
QUANTS = tuple(FORMATS)

_OF_OTHER_TOOLS = replace(INT8, group=32), *(replace(INT4, group=n, scale="float16") for n in (32, 64, 128))
LAYOUTS = {one.layout: one for one in (*_OWN, *_OF_OTHER_TOOLS)}  # all that have kernels
