"""Compiles the kernels for real GPUs, with the installed Triton. `make test-triton` tries the others."""

import os
import subprocess
import sys

import pytest

COMPILE = """
import sys
from triton.backends.compiler import GPUTarget
from kvguard.kernels.gpu.kernel_set import kernels_for

kind, arch, warp, binary = sys.argv[1:]
target = GPUTarget(kind, int(arch) if arch.isdigit() else arch, int(warp))
kernels = [kernel.compile(target) for kernel in kernels_for(all_shapes=arch != "100")]
assert all(kernel.asm[binary] for kernel in kernels)
print(kernels[0].asm.get("ptx") or kernels[0].asm["amdgcn"])
"""

# Each op is called on the CPU, and what it would launch is compiled with 16-byte alignment where it has that.
COMPILE_OPS = """
import sys, triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type
from kvguard.engine.gpu import checks, norms, quantise
from tests.backends.test_ops import calls

kind, arch, warp, binary = sys.argv[1:]
target = GPUTarget(kind, int(arch) if arch.isdigit() else arch, int(warp))

def compile_it(kernel, programs, *arguments, **constants):
    options = {name: constants.pop(name) for name in list(constants) if name.islower()}
    given = dict(zip(kernel.arg_names, arguments))
    constants |= {name: None for name, value in given.items() if value is None}
    types = {n: "constexpr" if n in constants else mangle_type(given[n]) for n in kernel.arg_names}
    aligned = [place for place, each in enumerate(arguments) if hasattr(each, "shape") or each == 64]
    hints = {(place,): [["tt.divisibility", 16]] for place in aligned}
    own = triton.compile(triton.compiler.ASTSource(kernel, types, constants, hints), target, options)
    print(kernel.fn.__name__, bool(own.asm[binary]))

checks.launch = norms.launch = quantise.launch = compile_it
for op, *arguments in calls("cpu").values():
    op(*arguments)
"""
TARGETS = {"sm_90": "cuda 90 32 cubin", "sm_100": "cuda 100 32 cubin", "gfx942": "hip gfx942 64 hsaco"}


def run_for_target(code, target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.check_output(
        [sys.executable, "-c", code, *TARGETS[target].split()],
        env={**environment, "KVGUARD_BACKEND": "triton"},
        text=True,
    )


@pytest.mark.parametrize("target", ["sm_90", "sm_100", pytest.param("gfx942", marks=pytest.mark.long)])
def test_the_kernels_compile_and_pass_one_has_wide_loads(target):
    """The last two are the transposed loads. A target with all the load shapes takes most of a minute."""
    loads = {
        "gfx942": ["load_dwordx4"],
        "sm_100": ["cache_hint.v4.b32"],
        "sm_90": ["cache_hint.v4.b32", "ld.global.v4.b32", "ld.global.v2.b32"],
    }
    code = run_for_target(COMPILE, target)
    assert [each for each in loads[target] if each not in code] == []


@pytest.mark.parametrize("target", TARGETS)
def test_the_engine_side_kernels_compile(target):
    kernels = ("_flag", "_norm", "_nvfp4", "_audit_logits", "_audit_ids")
    assert set(run_for_target(COMPILE_OPS, target).splitlines()) == {f"{name} True" for name in kernels}
