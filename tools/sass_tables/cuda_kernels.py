"""CUDA C++ kernels drawn at random: expressions, the math library, loops, switches and calls.

They are safe to run: each takes `(const unsigned* in, unsigned* out, int n, float scale)`, reads
`INPUTS` words, writes `OUTPUTS` words for each thread, has no race, and ends.
"""

from __future__ import annotations

from random import Random

INPUTS = 1024
OUTPUTS = 16
THREADS = 128

_INTEGERS = ["int", "unsigned", "long long", "unsigned long long", "short", "unsigned char"]
_TYPES = [*_INTEGERS, "int", "unsigned", "float", "float", "float", "double", "__half", "bfloat"]
_MATH = ["exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "floor", "ceil", "rint"]
_MATH += ["fabs", "exp2", "log1p", "atan", "cbrt", "trunc", "round", "asinh", "erfc", "log2"]
_PRELUDE = f"""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
typedef __nv_bfloat16 bfloat;
__constant__ float weights[16] = {{1, -2, 0.5f, 3, 7, 0.125f, -9, 4}};
__device__ int steps[8] = {{3, 1, 4, 1, 5, 9, 2, 6}};
__device__ __noinline__ float blend(float x, int k) {{ return x * weights[k & 15] + k; }}
#define WORD(i) in[(i) & {INPUTS - 1}]
"""


def module(seed: int, kernels: int) -> str:
    rng = Random(seed)
    return _PRELUDE + "\n".join(_Kernel(rng).text(f"drawn{number}") for number in range(kernels))


class _Kernel:
    def __init__(self, rng: Random) -> None:
        self.rng = rng
        kinds = ["int", "float", *rng.choices(_TYPES, k=3)]
        self.variables = {f"v{number}": kinds[number % 5] for number in range(OUTPUTS - 4)}

    def text(self, name: str) -> str:
        lines = [
            f'extern "C" __global__ void {name}(const unsigned* in, unsigned* out, int n, '
            "float scale) {",
            f"__shared__ float tile[{THREADS}]; int stack[8] = {{}};",
            f"int t = threadIdx.x, id = blockIdx.x * blockDim.x + t; out += id * {OUTPUTS};",
        ]
        for number, (variable, kind) in enumerate(self.variables.items()):
            word = f"(int)WORD(id * {number + 1} + n)"
            value = word if kind in _INTEGERS else f"{word} * 1e-9f"
            lines.append(f"{kind} {variable} = ({kind})({value});")
        lines += [self.statement(2, together=True) for _ in range(self.rng.randint(5, 12))]
        for number, (variable, kind) in enumerate(self.variables.items()):
            bits = variable if kind in _INTEGERS else f"__float_as_uint((float){variable})"
            lines.append(f"out[{number}] = {bits};")
        return "\n".join([*lines, "}"])

    def statement(self, depth: int, together: bool = False) -> str:
        """`together` says that all threads of the block reach it."""
        rng = self.rng
        variable, kind = rng.choice(list(self.variables.items()))
        index = self.value("int", 1)
        match rng.randrange(13 if together else 9) if depth else 0:
            case 1:
                return f"if ({self.test()}) {{ {self.block(depth)} }} else {{ {self.block(1)} }}"
            case 2:
                count = rng.choice(["4", "(n & 7)", "(t & 3)"])
                return f"for (int i = 0; i < {count}; ++i) {{ v0 += i; {self.block(depth)} }}"
            case 3:
                cases = "".join(f"case {n}: {self.statement(0)} break; " for n in range(5))
                return f"switch ({index} & 7) {{ {cases}}}"
            case 4:
                return f"stack[{index} & 7] = {self.value('int', 2)}; v5 += stack[v0 & 7];"
            case 5:
                operation = rng.choice(["Add", "Max", "Or", "Xor", "Exch"])
                return f"v0 ^= atomic{operation}(out + {OUTPUTS - 1}, (unsigned){index});"
            case 9:
                return (
                    f"tile[t] = {self.value('float', 2)}; __syncthreads(); "
                    f"v1 += tile[{index} & {THREADS - 1}]; __syncthreads();"
                )
            case 10:
                shuffle = rng.choice(["__shfl_xor_sync", "__shfl_down_sync", "__shfl_sync"])
                return f"for (int d = 16; d; d /= 2) v6 += {shuffle}(~0u, v6, d);"
            case 11:
                vote = rng.choice(
                    ["__ballot_sync(~0u, ", "__any_sync(~0u, ", "__syncthreads_count("]
                )
                return f"v5 += {vote}{self.test()});"
            case 12:
                return f"{{ uint4 q = ((const uint4*)in)[{index} & 63]; v0 += q.x * q.w ^ q.y; }}"
        return f"{variable} = {variable} + {self.value(kind, 3)};"

    def block(self, depth: int) -> str:
        return " ".join(self.statement(depth - 1) for _ in range(self.rng.randint(1, 3)))

    def test(self) -> str:
        kind = self.rng.choice(list(self.variables.values()))
        relation = self.rng.choice(["<", "<=", ">", ">=", "==", "!="])
        test = f"({self.value(kind, 1)} {relation} {self.value(kind, 0)})"
        if self.rng.random() < 0.25:
            return f"({test} {self.rng.choice(['&&', '||', '!='])} {self.test()})"
        return test

    def value(self, kind: str, depth: int) -> str:
        if not depth:
            return f"({kind})({self.leaf(kind)})"
        a, b = self.value(kind, depth - 1), self.value(kind, self.rng.randrange(depth))
        choices = [f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{a} * {b} + {self.value(kind, 0)}"]
        choices += [f"-{a}", *self.special(kind, a, b)]
        if self.rng.random() < 0.1:
            return f"({self.test()} ? {a} : {b})"
        return f"({kind})({self.rng.choice(choices)})"

    def special(self, kind: str, a: str, b: str) -> list[str]:
        rng = self.rng
        if kind in _INTEGERS:
            rare = [f"{a} / ({b} & 127 | 1)", f"{a} % 7", f"__popc({a})", f"__clz({a})"]
            rare += [f"__brev({a})", f"__umulhi({a}, {b})", f"__byte_perm({a}, {b}, 0x5140)"]
            return [
                *(f"{a} {rng.choice('&|^')} {b}", f"{a} << ({b} & 15)", f"~{a}", rng.choice(rare)),
                *(f"{a} >> {rng.randrange(1, 16)}", f"{rng.choice(['min', 'max'])}({a}, {b})"),
            ]
        if kind in ("float", "double"):
            suffix = "f" * (kind == "float")
            rare = [f"{a} / {b}", f"__expf({a})", f"__saturatef({a})", f"blend({a}, v0)"]
            call = f"{rng.choice(_MATH)}{suffix}({a})"
            return [call, f"fmax{suffix}({a}, {b})", f"fmin{suffix}({a}, {b})", rng.choice(rare)]
        return [f"__hmax({a}, {b})", f"__habs({a})", f"hexp({a})"]

    def leaf(self, kind: str) -> str:
        rng = self.rng
        variable, its_kind = rng.choice(list(self.variables.items()))
        if rng.random() < 0.65:
            same = [name for name, other in self.variables.items() if other == kind]
            if rng.random() < 0.8:
                return rng.choice(same)
            return variable if its_kind in _INTEGERS else f"(float){variable}"
        if kind in _INTEGERS:
            return rng.choice(
                ["n", "t", "blockIdx.x", "WORD(v0)", "steps[v5 & 7]", str(rng.randint(-99, 5000))]
            )
        return rng.choice(["scale", "weights[3]", "weights[t & 15]", f"{rng.uniform(-4, 4):.3f}f"])
