"""Prints a graph's operations as Triton statements."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from steprule.graph.symbols import Symbol

_TERMS_AT_ONCE = 2048
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in {**_SIGNS, "lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "exp", "log")},
    **{op: f"tl.{op}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
    # Triton's own negation subtracts from zero, which loses the sign of a zero.
    "neg": "{0} * -1",
    "sqrt": "tl.{sqrt}({0})",
    "pow": "power({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
    "ratio": "tl.where({1} == 0, 0.0, {0} / {1})",
    # Twice by the reciprocal root, once with the divisor's sign. A division takes nine instructions, and this four.
    "quick_div": "{0} * tl.rsqrt(tl.abs({1})) * (tl.rsqrt(tl.abs({1})).to(tl.int32, bitcast=True)"
    " | ({1}.to(tl.int32, bitcast=True) & -2147483648)).to(tl.float32, bitcast=True)",
    "flush": "tl.where(tl.abs({0}) < {1}, 0.0, {0})",
    "to_int": "{0}.to(tl.int32)",
    "to_real": "{0}.to({real})",
    "to_bits": "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True).to({real})",
    "block_max": "tl.maximum(tl.max(tl.where(inside, {0}, 0), axis=1, keep_dims=True), 0)",
}

# Triton's interpreter has no pow. An exponent beyond 2³⁰ counts as even.
PRELUDE = """import triton
import triton.language as tl


@triton.jit
def power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    size = tl.exp(exponent * tl.log(tl.abs(base)))
    size = tl.where((exponent == 0) | (base == 1) | ((base == -1) & (exponent == exponent)), 1.0, size)
    bounded = tl.where(tl.abs(exponent) < 1073741824.0, exponent, 0.0)
    whole = bounded.to(tl.int32)
    is_whole = whole.to(bounded.dtype) == bounded
    is_negative = (base < 0) | (1 / base < 0)
    signed = tl.where(is_negative & is_whole & ((whole & 1) == 1), size * -1, size)
    return tl.where((base < 0) & (base > float("-inf")) & ~is_whole, float("nan"), signed)
"""


class Printer:
    """Names each value `prefix` and a number. Constants are tensors of `shape`, and `names` are already defined."""

    def __init__(
        self, prefix: str, precision: str, shape: str, names: Mapping[Symbol, str], keeps_subnormals: bool = False
    ) -> None:
        self.real, self._prefix, self._shape, self._names = f"tl.{precision}", prefix, shape, dict(names)
        # The quick float32 root takes a subnormal number for zero.
        self._sqrt = "sqrt_rn" if keeps_subnormals and precision == "float32" else "sqrt"

    def name(self, symbol: Symbol) -> str:
        if symbol.op != "constant":
            return self._names[symbol]
        # A bare literal would be rounded to float32.
        dtype = {"real": self.real, "int": "tl.int32", "bool": "tl.int1"}[symbol.kind]
        literal = f'float("{symbol.detail}")' if symbol.kind == "real" else symbol.detail
        return f"tl.full({self._shape}, {literal}, {dtype})"

    def assign(self, symbols: Iterable[Symbol], read: Callable[[Symbol], str]) -> Iterator[str]:
        """A statement for each symbol. `read` gives the expression for a leaf."""
        for symbol in symbols:
            if symbol.op == "constant":
                continue
            if symbol.op == "leaf":
                text = read(symbol)
            else:
                text = _FORMS[symbol.op].format(*map(self.name, symbol.args), real=self.real, sqrt=self._sqrt)
            self._names[symbol] = f"{self._prefix}{len(self._names)}"
            yield f"{self._names[symbol]} = {text}"


def add_up(name: str, pointer: str, count: str) -> Iterator[str]:
    """Statements that give `name` the sum of some float64 numbers, as a tensor of one element."""
    yield f"{name}_terms = tl.zeros([{_TERMS_AT_ONCE}], tl.float64)"
    yield f"{name}_done = {count} * 0"
    yield f"while {name}_done < {count}:"
    yield f"    place = {name}_done + tl.arange(0, {_TERMS_AT_ONCE})"
    yield f"    {name}_terms += tl.load({pointer} + place, place < {count}, 0.0)"
    yield f"    {name}_done += {_TERMS_AT_ONCE}"
    yield f"{name} = tl.sum({name}_terms, axis=0, keep_dims=True)"


def indent(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def module_text(kernels: Mapping[str, Iterable[str]]) -> str:
    """`kernels` has each one's statements, by its name and parameters.

    Triton would compile a kernel again for an argument that is 1 or a multiple of 16, and that copy would be unchecked.
    """
    definitions = []
    for header, body in kernels.items():
        decorator = f"@triton.jit(do_not_specialize=range({header.count(',') + 1}))"
        definitions.append("\n".join([decorator, f"def {header}:", *indent(body)]))
    return "\n\n".join([PRELUDE, *definitions]) + "\n"
