"""Widens and narrows integers with the byte permutes of AVX-512, which do a shift by whole bytes at the same time."""

from llvmlite import ir
from numba.core import cgutils

from steprule.backends.cpu.native import I32

_BYTE = ir.IntType(8)
_REGISTER_BYTES = 64
_REGISTER = ir.VectorType(_BYTE, _REGISTER_BYTES)


class Permutes:
    """For tiles of 32 lanes.

    `zero` is a 0 that the compiler cannot see. It would replace a permute of constant order by up to four operations.
    """

    def __init__(self, builder: ir.IRBuilder, zero: ir.Value) -> None:
        self._builder, self._zero = builder, builder.trunc(zero, _BYTE)

    def narrowed(self, integers: ir.Value, kind: ir.IntType, shift: int) -> ir.Value:
        """`integers >> shift` as `kind`, for two registers of 32-bit integers."""
        size, lanes = kind.width // 8, integers.type.count
        order = [4 * lane + shift // 8 + byte for lane in range(lanes) for byte in range(size)]
        both = self._builder.bitcast(integers, ir.VectorType(_BYTE, 2 * _REGISTER_BYTES))
        low, high = (self._lanes(both, both, range(at, at + _REGISTER_BYTES)) for at in (0, _REGISTER_BYTES))
        picked = self._permuted(low, high, order + [0] * (_REGISTER_BYTES - len(order)))
        return self._builder.bitcast(self._lanes(picked, picked, range(len(order))), ir.VectorType(kind, lanes))

    def in_top_half(self, halves: ir.Value) -> ir.Value:
        """`halves << 16` as 32-bit integers, for one register of 16-bit integers."""
        source, lanes = self._builder.bitcast(halves, _REGISTER), halves.type.count
        order = [byte for lane in range(lanes) for byte in (_REGISTER_BYTES, _REGISTER_BYTES, 2 * lane, 2 * lane + 1)]
        low, high = (
            self._permuted(source, _REGISTER(None), order[at:][:_REGISTER_BYTES]) for at in (0, _REGISTER_BYTES)
        )
        return self._builder.bitcast(self._lanes(low, high, range(len(order))), ir.VectorType(I32, lanes))

    def _permuted(self, low: ir.Value, high: ir.Value, order: list[int]) -> ir.Value:
        builder = self._builder
        zeros = builder.insert_element(_REGISTER(None), self._zero, I32(0))
        hidden_order = builder.xor(_REGISTER([_BYTE(byte) for byte in order]), zeros)
        kind = ir.FunctionType(_REGISTER, [_REGISTER] * 3)
        permute = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512.vpermi2var.qi.512")
        return builder.call(permute, [low, hidden_order, high])

    def _lanes(self, first: ir.Value, second: ir.Value, lanes: range) -> ir.Value:
        return self._builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))([I32(at) for at in lanes]))
