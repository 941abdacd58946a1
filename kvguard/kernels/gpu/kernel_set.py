"""Lists the kernels as they are compiled, each with its warps and its constants."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import triton

from kvguard.kernels.gpu import abi, copy, passes

# This lets 20 programs share an SM, each with two steps' loads in flight. It is the fastest on an H100.
_REGISTERS = 96


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Any
    warps: int = 1
    constants: dict[str, int] = field(default_factory=dict)

    def compile(self, target: Any = None) -> Any:
        """Compiles without Triton's launcher, which recompiles for an argument's alignment or size."""
        names = inspect.signature(self.function.fn).parameters
        signature = {name: "constexpr" if name in self.constants else "i64" for name in names}
        return triton.compile(
            triton.compiler.ASTSource(self.function, signature, self.constants),
            target,
            {"num_warps": self.warps, "enable_fp_fusion": False, "maxnreg": _REGISTERS},
        )


COPY_IN, COPY_OUT = Kernel(copy.copy_in, 4), Kernel(copy.copy_out, 8)
PASS_TWO, ZERO = Kernel(passes.pass_two), Kernel(passes.zero)
# These two are indexed by whether they have all the load shapes, or only the basic ones.
PASS_ONE, SCRUB = (
    [Kernel(function, 1, {"SHAPES": len(shapes)}) for shapes in (abi.BASIC_SHAPES, abi.LOAD_SHAPES)]
    for function in (passes.pass_one, passes.scrub)
)


def kernels_for(all_shapes: bool) -> list[Kernel]:
    return [PASS_ONE[all_shapes], SCRUB[all_shapes], PASS_TWO, ZERO, COPY_IN, COPY_OUT]
