"""The formats of quantized weights. The options, the rounding and every route's kernels follow from this table."""

from dataclasses import dataclass, field, replace
from typing import Literal

Element = Literal["int8", "int4", "e4m3", "e2m1"]
Scale = Literal["float16", "uint8", "int8", "e4m3", "e8m0"]

_SPAN = 64  # inputs that a kernel takes at a time


@dataclass(frozen=True)
class Format:
    """A weight format, such as int4: its element type, group size and type of scale."""

    name: str
    element: Element
    group: int  # consecutive inputs that share a scale
    scale: Scale
    # The scales that rounding tries, as multiples of the scale that just covers the group's range. A smaller scale
    # clips the largest weights, and rounds the rest more finely. A larger scale shifts a float format's uneven steps.
    trials: tuple[float, ...] = field(default=(1,), repr=False)
    has_minimums: bool = False  # each group has an additive offset, in the scale's type, and no zero point
    block: int = 0  # if not 0, the scales and minimums of that many inputs share a float16 scale of their own

    @property
    def layout(self) -> str:
        """The name of the exact layout. Checkpoints and kernels use it to tell apart formats that share a `name`."""
        parts = [self.element, str(self.group), self.scale]
        if self.has_minimums:
            parts.append("min")
        if self.block:
            parts.append(str(self.block))
        return "/".join(parts)

    @property
    def bits(self) -> int:
        return {"int4": 4, "e2m1": 4, "int8": 8, "e4m3": 8}[self.element]

    @property
    def has_zeros(self) -> bool:
        return self.element == "int4" and not self.has_minimums

    @property
    def unit(self) -> int:
        """A row can be cut only at multiples of this many inputs."""
        return self.block or self.group

    def padded(self, inputs: int) -> int:
        """Rounds a number of inputs up to whole groups or blocks, and to a multiple of 64."""
        return inputs + -inputs % max(self.unit, _SPAN)

    def arrays(self, outputs: int, inputs: int) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each array of a `Quantized`."""
        inputs = self.padded(inputs)
        by_group = (inputs // self.group, outputs), "float16" if self.scale == "float16" else "uint8"
        by_block = (inputs // self.unit, outputs), "float16"
        return {
            "codes": ((outputs, inputs * self.bits // 8), "uint8"),
            "scales": by_group,
            "row_scales": ((outputs,), "float32"),
            **({"zeros": ((-(-inputs // self.group // 2), outputs), "uint8")} if self.has_zeros else {}),
            **({"minimums": by_group} if self.has_minimums else {}),
            **({"block_scales": by_block} if self.block else {}),
            **({"block_minimums": by_block} if self.block and self.has_minimums else {}),
        }


_OWN = (
    INT8 := Format("int8", "int8", 64, "float16", (1 + 2**-11,)),  # so that rounding the scale clips nothing
    INT4 := Format("int4", "int4", 32, "uint8", (0.74, 0.82, 0.87, 0.9, 0.93, 0.96, 0.99, 1.02, 1.05)),
    Format("fp8", "e4m3", 64, "float16", (1, 1.15, 1.32, 1.52, 1.74)),
    MXFP4 := Format("mxfp4", "e2m1", 32, "e8m0", (0.7, 1.4)),
    NVFP4 := Format("nvfp4", "e2m1", 16, "e4m3", (0.84, 0.92, 1, 1.09, 1.19, 1.37, 1.5)),
)
FORMATS = {kind.name: kind for kind in _OWN} | {"fp4": NVFP4}  # by the value of `quant`
QUANTS = tuple(FORMATS)

_OF_OTHER_TOOLS = replace(INT8, group=32), *(replace(INT4, group=n, scale="float16") for n in (32, 64, 128))
_OF_GGUF = (  # five and six bits are held as bytes
    Q4_1 := Format("q4_1", "int4", 32, "float16", has_minimums=True),
    Q5_1 := Format("q5_1", "int8", 32, "float16", has_minimums=True),
    Q4_K := Format("q4_k", "int4", 32, "uint8", has_minimums=True, block=256),
    Q5_K := Format("q5_k", "int8", 32, "uint8", has_minimums=True, block=256),
    Q6_K := Format("q6_k", "int8", 16, "int8", block=256),
)
LAYOUTS = {kind.layout: kind for kind in (*_OWN, *_OF_OTHER_TOOLS, *_OF_GGUF)}  # every format with kernels
