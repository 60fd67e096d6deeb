"""The instructions that multiply words and round to bfloat16, as functions in LLVM's text form.

TVM 0.27 crashes on their operand types, so each is an inlined function that takes 32-bit lanes.
"""

from dataclasses import dataclass

from tunemill.kernels.kernel import Precision
from tunemill.targets.target import Cpu


@dataclass(frozen=True)
class DotInstruction:
    """Adds to each lane of `%sum` the dot product of its words in `%left` and `%right`."""

    feature: str
    precision: Precision
    lanes: tuple[int, ...]
    """The widths in which it exists, the narrowest first."""
    code: str
    activations: str = "uint8"
    weight_limit: int = 127


_VNNI = """
%a = bitcast <{n} x i32> %left to <{bytes} x i8>
%b = bitcast <{n} x i32> %right to <{bytes} x i8>
%out = call <{n} x i32> @llvm.x86.avx512.vpdpbusd.{bits}(<{n} x i32> %sum, <{bytes} x i8> %a, <{bytes} x i8> %b)
"""  # noqa: E501
_MULTIPLY_ADD = """
%a = bitcast <{n} x i32> %left to <{bytes} x i8>
%b = bitcast <{n} x i32> %right to <{bytes} x i8>
%pairs = call <{halves} x i16> @llvm.x86.{pairs}(<{bytes} x i8> %a, <{bytes} x i8> %b)
%fours = call <{n} x i32> @llvm.x86.{fours}(<{halves} x i16> %pairs, <{halves} x i16> splat (i16 1))
%out = add <{n} x i32> %sum, %fours
"""
_SDOT = """
%a = bitcast <4 x i32> %left to <16 x i8>
%b = bitcast <4 x i32> %right to <16 x i8>
%out = call <4 x i32> @llvm.aarch64.neon.sdot.v4i32.v16i8(<4 x i32> %sum, <16 x i8> %b, <16 x i8> %a)
"""  # noqa: E501
_DPBF16PS = """
%a = bitcast <{n} x i32> %left to <{halves} x bfloat>
%b = bitcast <{n} x i32> %right to <{halves} x bfloat>
%out = call <{n} x float> @llvm.x86.avx512bf16.dpbf16ps.{bits}(<{n} x float> %sum, <{halves} x bfloat> %a, <{halves} x bfloat> %b)
"""  # noqa: E501
_BFDOT = """
%a = bitcast <4 x i32> %left to <8 x bfloat>
%b = bitcast <4 x i32> %right to <8 x bfloat>
%out = call <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(<4 x float> %sum, <8 x bfloat> %b, <8 x bfloat> %a)
"""  # noqa: E501
_MULTIPLY_ADD_NAMES = {
    4: {"pairs": "ssse3.pmadd.ub.sw.128", "fours": "sse2.pmadd.wd"},
    8: {"pairs": "avx2.pmadd.ub.sw", "fours": "avx2.pmadd.wd"},
    16: {"pairs": "avx512.pmaddubs.w.512", "fours": "avx512.pmaddw.d.512"},
}

# `pmaddubsw` saturates the sum of two products at 16 bits, which 2 x 255 x 64 does not reach.
DOT_INSTRUCTIONS = {
    each.feature: each
    for each in (
        DotInstruction("avx512vnni", "int8", (4, 8, 16), _VNNI),
        DotInstruction("avxvnni", "int8", (4, 8), _VNNI),
        DotInstruction("avx512bw", "int8", (4, 8, 16), _MULTIPLY_ADD, weight_limit=64),
        DotInstruction("avx2", "int8", (4, 8), _MULTIPLY_ADD, weight_limit=64),
        DotInstruction("dotprod", "int8", (4,), _SDOT, activations="int8"),
        DotInstruction("avx512bf16", "bfloat16", (4, 8, 16), _DPBF16PS),
        DotInstruction("bf16", "bfloat16", (4,), _BFDOT),
    )
}
"""By LLVM's name of the feature, the best first."""


def dot_instructions(cpu: Cpu, precision: Precision) -> list[DotInstruction]:
    """Those that this processor has, the best first."""
    known = DOT_INSTRUCTIONS.values()
    return [each for each in known if each.precision == precision and each.feature in cpu.features]


def dot_function(name: str, instruction: DotInstruction, lanes: int) -> str:
    """`name(sum, left, right)`, for any number of lanes: spare ones are computed and dropped."""
    total = "i32" if instruction.precision == "int8" else "float"
    width = next((n for n in instruction.lanes if n >= lanes), instruction.lanes[-1])
    sizes = {"n": width, "halves": 2 * width, "bytes": 4 * width, "bits": 32 * width}
    arguments = {"sum": total, "left": "i32", "right": "i32"}
    whole = ", ".join(f"<{width} x {kind}> %{each}" for each, kind in arguments.items())
    lines = [
        f"define internal <{width} x {total}> @{name}_whole({whole}) alwaysinline {{",
        instruction.code.format(**sizes, **_MULTIPLY_ADD_NAMES[width]),
        f"ret <{width} x {total}> %out\n}}",
    ]
    given = ", ".join(f"{_type(lanes, kind)} %{each}_any" for each, kind in arguments.items())
    lines.append(f"define linkonce_odr {_type(lanes, total)} @{name}({given}) alwaysinline {{")
    for each, kind in arguments.items():
        lines.append(f"%{each} = bitcast {_type(lanes, kind)} %{each}_any to <{lanes} x {kind}>")
    vector, done = f"<{lanes} x {total}>", "%sum"
    for start in range(0, lanes, width):
        taken = [min(start + lane, lanes - 1) for lane in range(width)]
        for each, kind in arguments.items():
            lines.append(f"%{each}{start} = {_shuffle(lanes, kind, f'%{each}', 'poison', taken)}")
        parts = ", ".join(f"<{width} x {kind}> %{each}{start}" for each, kind in arguments.items())
        spread = [lane % width for lane in range(lanes)]
        merged = [lane + lanes * (start <= lane < start + width) for lane in range(lanes)]
        lines += [
            f"%part{start} = call <{width} x {total}> @{name}_whole({parts})",
            f"%spread{start} = {_shuffle(width, total, f'%part{start}', 'poison', spread)}",
            f"%done{start} = {_shuffle(lanes, total, done, f'%spread{start}', merged)}",
        ]
        done = f"%done{start}"
    result = _type(lanes, total)
    return "\n".join([*lines, f"%out = bitcast {vector} {done} to {result}\nret {result} %out\n}}"])


def rounding_function(name: str, lanes: int) -> str:
    """`name(x)` rounds float32 to bfloat16. LLVM needs a bfloat16 instruction set for it."""
    wide, narrow, bits = (_type(lanes, kind) for kind in ("float", "bfloat", "i16"))
    return f"""define linkonce_odr {bits} @{name}({wide} %x) alwaysinline {{
%rounded = fptrunc {wide} %x to {narrow}
%bits = bitcast {narrow} %rounded to {bits}
ret {bits} %bits
}}"""


def _type(lanes: int, element: str) -> str:
    return f"<{lanes} x {element}>" if lanes > 1 else element


def _shuffle(lanes: int, element: str, first: str, second: str, order: list[int]) -> str:
    vector, mask = f"<{lanes} x {element}>", ", ".join(f"i32 {lane}" for lane in order)
    return f"shufflevector {vector} {first}, {vector} {second}, <{len(order)} x i32> <{mask}>"
