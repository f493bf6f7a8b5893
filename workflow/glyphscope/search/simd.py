"""The vector intrinsics of the search, their LLVM code generation and their numba type.

A *vector* has one bit, a *lane*, for each prototype of a block. A *counter* is a tuple of
vectors: the binary digits of one integer per lane, least significant first, with a sticky top
digit. A *table* is a uint64 array of consecutive vectors, its *rows*.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from glyphscope.utils.jit import CPU_FEATURES

_HAS_AVX512 = "+avx512f" in CPU_FEATURES
# AVX-512 and NEON have three-input logic, so their full adders take 2 and 3 instructions, not 5.
_USES_PAIR_ADDERS = "+avx2" in CPU_FEATURES and not _HAS_AVX512
WORDS = 8 if _HAS_AVX512 else 4
LANES = 64 * WORDS

WORD = ir.IntType(64)
VECTOR = ir.VectorType(WORD, WORDS)
ZERO = VECTOR([0] * WORDS)

# Row n holds the four binary digits of n, each broadcast to all 64 bits of a word.
_NIBBLE_MASKS = -(np.arange(16)[:, None] >> np.arange(4) & 1)

Value = Any  # a numba type during type inference, an LLVM value during code generation

_Pair = tuple[Value, Value]  # two vectors a and b, encoded as (a, a ^ b)

_STEP_DIGIT_COUNT = 4
ROWS_PER_STEP = 2**_STEP_DIGIT_COUNT  # table rows that one call of `add_table_rows` adds
SHORT_DIGIT_COUNT = 8  # binary digits of a truncated counter
MAX_RUN_LENGTH = 64  # queries; a 64-bit mask has one bit per query

Counter = Any


class _VectorType(types.Type):
    pass


VECTOR_NUMBA_TYPE = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Value, numba_type: Value) -> None:
        super().__init__(manager, numba_type, VECTOR)


class _Bits:
    """An LLVM value whose operators &, |, ^ and ~ emit bitwise instructions."""

    def __init__(self, builder: Value, value: Value) -> None:
        self.builder = builder
        self.value = value

    def __and__(self, other: "_Bits") -> "_Bits":
        return _Bits(self.builder, self.builder.and_(self.value, other.value))

    def __or__(self, other: "_Bits") -> "_Bits":
        return _Bits(self.builder, self.builder.or_(self.value, other.value))

    def __xor__(self, other: "_Bits") -> "_Bits":
        return _Bits(self.builder, self.builder.xor(self.value, other.value))

    def __invert__(self) -> "_Bits":
        return _Bits(self.builder, self.builder.not_(self.value))


class Emitter:
    """An LLVM IR builder for one intrinsic call, with helpers for vector operations."""

    def __init__(self, context: Value, builder: Value, signature: Value, values: Value) -> None:
        self.context = context
        self.builder = builder
        self.result_type = signature.return_type
        self.arguments = [
            self._unwrap_argument(*pair) for pair in zip(signature.args, values, strict=True)
        ]

    def _unwrap_argument(self, numba_type: Value, value: Value) -> Value:
        """Return `value` as a data pointer (array), an int64 (integer) or a list (tuple)."""
        if isinstance(numba_type, types.Array):
            return self.context.make_array(numba_type)(self.context, self.builder, value).data
        if isinstance(numba_type, types.Integer):
            return self.context.cast(self.builder, value, numba_type, types.int64)
        if isinstance(numba_type, types.UniTuple):
            return cgutils.unpack_tuple(self.builder, value)
        return value

    def get_row_pointer(self, table: Value, row_index: Value, row_offset: int = 0) -> Value:
        """Return a pointer to row `row_index + row_offset` of `table`."""
        rows = self.builder.bitcast(table, VECTOR.as_pointer())
        return self.builder.gep(rows, [self.builder.add(row_index, WORD(row_offset))])

    def load_row(self, table: Value, row_index: Value, row_offset: int = 0) -> Value:
        return self.builder.load(self.get_row_pointer(table, row_index, row_offset), align=8)

    def load_integers(self, array: Value, start: Value, integer_count: int) -> list[Value]:
        """Load `integer_count` unsigned integers from `array[start:]`.

        Loading whole 64-bit words reduces load-port pressure.
        """
        builder = self.builder
        element_type = array.type.pointee
        words = builder.bitcast(builder.gep(array, [start]), WORD.as_pointer())
        integers = []
        for word_index in range(integer_count * element_type.width // 64):
            word = builder.load(builder.gep(words, [WORD(word_index)]))
            for shift in range(0, 64, element_type.width):
                truncated = builder.trunc(builder.lshr(word, WORD(shift)), element_type)
                integers.append(builder.zext(truncated, WORD))
        return integers

    def is_zero(self, value: Value) -> Value:
        integer_type = ir.IntType(LANES)
        return self.builder.icmp_unsigned(
            "==", self.builder.bitcast(value, integer_type), integer_type(0)
        )

    def call_intrinsic(self, name: str, return_type: Value, *arguments: Value) -> Value:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments)

    def apply_ternary_logic(self, formula: Callable[..., Value], *inputs: Value) -> Value:
        """Emit a bitwise `formula` of three vectors, as a single instruction on AVX-512."""
        if _HAS_AVX512:  # without the explicit intrinsic, LLVM emits 50% more instructions
            truth_table = ir.IntType(32)(formula(0xF0, 0xCC, 0xAA) & 0xFF)
            return self.call_intrinsic(
                "llvm.x86.avx512.pternlog.q.512", VECTOR, *inputs, truth_table
            )
        return formula(*(_Bits(self.builder, value) for value in inputs)).value

    def add_with_carry(self, a: Value, b: Value, c: Value) -> tuple[Value, Value]:
        """Return the lane-wise sum and carry of the bits `a`, `b` and `c`."""
        if _USES_PAIR_ADDERS:
            return self._add_pair(a, (b, self._emit_xor(b, c)))
        total = self.apply_ternary_logic(lambda a, b, c: a ^ b ^ c, a, b, c)
        return total, self.apply_ternary_logic(lambda b, c, t: b & c | (b ^ c) & ~t, b, c, total)

    def _emit_xor(self, a: Value, b: Value) -> Value:
        """Return `a ^ b` behind a fence: LLVM's reassociation would undo the sharing of XORs."""
        float_type = ir.VectorType(ir.DoubleType(), WORDS)
        value = self.builder.bitcast(self.builder.xor(a, b), float_type)
        fenced = self.call_intrinsic(f"llvm.arithmetic.fence.v{WORDS}f64", float_type, value)
        return self.builder.bitcast(fenced, VECTOR)

    def _add_pair(self, digit: Value, pair: _Pair) -> tuple[Value, Value]:
        """Return the sum and the carry of `digit` and both bits of `pair`."""
        first, parity = pair
        total = self._emit_xor(digit, parity)
        return total, self._emit_xor(total, self.builder.or_(parity, self._emit_xor(first, digit)))

    def _add_two_pairs(self, digit: Value, left: _Pair, right: _Pair) -> tuple[Value, _Pair]:
        """Return the sum of `digit` and both pairs, and the two carries as a pair.

        This is the 8-gate double full adder of Demenkov, Kojevnikov, Kulikov and Yaroslavtsev
        (2010). Each term is a carry XOR `middle`, so `middle` cancels in the carries' parity.
        """
        builder = self.builder
        middle = self._emit_xor(digit, left[1])
        left_term = builder.or_(left[1], self._emit_xor(left[0], digit))
        right_term = builder.and_(builder.not_(right[1]), self._emit_xor(right[0], middle))
        carries = self._emit_xor(left_term, middle), self._emit_xor(left_term, right_term)
        return self._emit_xor(middle, right[1]), carries

    def add_with_pair_adders(self, digits: list[Value], addends: list[Value]) -> Value:
        """Do as `add_with_full_adders` does, in 68 two-input instructions instead of 75."""
        pairs = [
            (a, self._emit_xor(a, b)) for a, b in zip(addends[::2], addends[1::2], strict=True)
        ]
        for digit_index in range(_STEP_DIGIT_COUNT - 1):
            carries = []
            for left, right in zip(pairs[::2], pairs[1::2], strict=True):
                digits[digit_index], pair = self._add_two_pairs(digits[digit_index], left, right)
                carries.append(pair)
            pairs = carries
        digits[_STEP_DIGIT_COUNT - 1], carry = self._add_pair(digits[_STEP_DIGIT_COUNT - 1], *pairs)
        return carry

    def add_with_full_adders(self, digits: list[Value], addends: list[Value]) -> Value:
        """Add ROWS_PER_STEP `addends` to the low `digits` in place, and return the carry."""
        for digit_index in range(_STEP_DIGIT_COUNT):
            carries = []
            while len(addends) > 2:
                sum_bits, carry = self.add_with_carry(*addends[:3])
                addends = [*addends[3:], sum_bits]
                carries.append(carry)
            # Adding the previous digit last shortens the dependency chain between calls.
            digits[digit_index], carry = self.add_with_carry(digits[digit_index], *addends)
            addends = [*carries, carry]
        return carry

    def broadcast_scalar(self, value: Value, element_count: int) -> Value:
        """Return a vector of `element_count` copies of the scalar `value`."""
        seed_vector = self.builder.insert_element(
            ir.VectorType(value.type, element_count)(None), value, WORD(0)
        )
        return self.builder.shuffle_vector(
            seed_vector, seed_vector, ir.VectorType(ir.IntType(32), element_count)(None)
        )

    def broadcast_digits(self, value: Value, digit_count: int) -> list[Value]:
        """Return `digit_count` counter digits that hold `value` in every lane."""
        builder = self.builder
        table_type = types.int64[:, ::1]
        constant = self.context.make_constant_array(builder, table_type, _NIBBLE_MASKS)
        table = self.context.make_array(table_type)(self.context, builder, constant).data
        digits = []
        for digit_index in range(digit_count):
            nibble = builder.and_(builder.lshr(value, WORD(digit_index // 4 * 4)), WORD(15))
            offset = builder.add(builder.mul(nibble, WORD(4)), WORD(digit_index % 4))
            digits.append(self.broadcast_scalar(builder.load(builder.gep(table, [offset])), WORDS))
        return digits

    def make_counter(self, digits: list[Value]) -> Value:
        return self.context.make_tuple(self.builder, self.result_type, digits)


def make_code_generator(body: Any) -> Any:
    """Wrap `body(emitter, *arguments)` as a code generator with numba's signature."""

    def generate_code(context: Value, builder: Value, signature: Value, values: Value) -> Value:
        emitter = Emitter(context, builder, signature, values)
        return body(emitter, *emitter.arguments)

    return generate_code


@intrinsic
def load_counter(_: Value, table: Value, digits: Value) -> Value:
    """Load a counter from `table`. The tuple `digits` fixes its length at compile time."""

    def emit_ir(emitter: Emitter, table: Value, digits: Value) -> Value:
        return emitter.make_counter(
            [emitter.load_row(table, WORD(digit_index)) for digit_index in range(len(digits))]
        )

    return types.UniTuple(VECTOR_NUMBA_TYPE, len(digits))(table, digits), make_code_generator(
        emit_ir
    )


@intrinsic
def add_table_rows(_: Value, counter: Value, table: Value, offsets: Value, start: Value) -> Value:
    """Add to `counter` the ROWS_PER_STEP rows of `table` at the word offsets `offsets[start:]`."""

    def emit_ir(
        emitter: Emitter, digits: Value, table: Value, offsets: Value, start: Value
    ) -> Value:
        builder = emitter.builder
        addends = [
            emitter.load_row(builder.gep(table, [offset]), WORD(0))
            for offset in emitter.load_integers(offsets, start, ROWS_PER_STEP)
        ]
        add = emitter.add_with_pair_adders if _USES_PAIR_ADDERS else emitter.add_with_full_adders
        carry = add(digits, addends)
        for digit_index in range(_STEP_DIGIT_COUNT, len(digits) - 1):
            digit = digits[digit_index]
            digits[digit_index], carry = builder.xor(digit, carry), builder.and_(digit, carry)
        digits[-1] = builder.or_(digits[-1], carry)
        return emitter.make_counter(digits)

    return counter(counter, table, offsets, start), make_code_generator(emit_ir)


@intrinsic
def add_scalar(_: Value, counter: Value, value: Value) -> Value:
    """Add `value` to every lane of `counter`. `value` must fit below the top digit."""

    def emit_ir(emitter: Emitter, digits: Value, value: Value) -> Value:
        carry = ZERO
        for digit_index, addend in enumerate(emitter.broadcast_digits(value, len(digits) - 1)):
            digits[digit_index], carry = emitter.add_with_carry(digits[digit_index], addend, carry)
        digits[-1] = emitter.builder.or_(digits[-1], carry)
        return emitter.make_counter(digits)

    return counter(counter, value), make_code_generator(emit_ir)


@intrinsic
def truncate_counter(_: Value, counter: Value, minimum: Value) -> Value:
    """Return `counter - minimum` in SHORT_DIGIT_COUNT digits; the top digit flags overflow."""

    def emit_ir(emitter: Emitter, digits: Value, minimum: Value) -> Value:
        carry = ZERO
        difference_digits = []
        for digit, negated in zip(
            digits, emitter.broadcast_digits(emitter.builder.neg(minimum), len(digits)), strict=True
        ):
            total, carry = emitter.add_with_carry(digit, negated, carry)
            difference_digits.append(total)
        return emitter.make_counter(
            [
                *difference_digits[: SHORT_DIGIT_COUNT - 1],
                reduce(emitter.builder.or_, difference_digits[SHORT_DIGIT_COUNT - 1 :]),
            ]
        )

    return types.UniTuple(VECTOR_NUMBA_TYPE, SHORT_DIGIT_COUNT)(
        counter, minimum
    ), make_code_generator(emit_ir)


@intrinsic
def mask_lanes_at_most(_: Value, counter: Value, limit: Value) -> Value:
    """Return the mask of lanes where `counter <= limit`. `limit` must fit the counter's digits."""

    def emit_ir(emitter: Emitter, digits: Value, limit: Value) -> Value:
        mask = emitter.builder.not_(ZERO)
        for digit, bound in zip(digits, emitter.broadcast_digits(limit, len(digits)), strict=True):
            mask = emitter.apply_ternary_logic(
                lambda w, x, b: b & ~x | w & (b | ~x), mask, digit, bound
            )
        return mask

    return VECTOR_NUMBA_TYPE(counter, limit), make_code_generator(emit_ir)


@intrinsic
def get_min_count(_: Value, counter: Value) -> Value:
    """Return the minimum of `counter` over all lanes."""

    def emit_ir(emitter: Emitter, digits: Value) -> Value:
        builder = emitter.builder
        candidate_mask = builder.not_(ZERO)
        value = WORD(0)
        for digit in reversed(digits):
            zeros = builder.and_(candidate_mask, builder.not_(digit))
            all_ones = emitter.is_zero(zeros)
            candidate_mask = builder.select(all_ones, candidate_mask, zeros)
            value = builder.add(builder.add(value, value), builder.zext(all_ones, WORD))
        return value

    return types.int64(counter), make_code_generator(emit_ir)


@intrinsic
def mask_values_at_least(
    _: Value, values: Value, start: Value, stop: Value, minimum: Value
) -> Value:
    """Return a bit mask of `values[start:stop] >= minimum`, for uint16 `values`.

    MAX_RUN_LENGTH elements are always read, so `values` must be padded.
    """

    def emit_ir(
        emitter: Emitter, values: Value, start: Value, stop: Value, minimum: Value
    ) -> Value:
        builder = emitter.builder
        vector_type = ir.VectorType(ir.IntType(16), MAX_RUN_LENGTH)
        pointer = builder.bitcast(builder.gep(values, [start]), vector_type.as_pointer())
        minimums = emitter.broadcast_scalar(
            builder.trunc(minimum, vector_type.element), MAX_RUN_LENGTH
        )
        mask = builder.icmp_unsigned(">=", builder.load(pointer, align=2), minimums)
        padding_count = builder.sub(WORD(MAX_RUN_LENGTH), builder.sub(stop, start))
        return builder.and_(builder.bitcast(mask, WORD), builder.lshr(WORD(-1), padding_count))

    return types.uint64(values, start, stop, minimum), make_code_generator(emit_ir)


@intrinsic
def is_empty(_: Value, lanes: Value) -> Value:
    def emit_ir(emitter: Emitter, lanes: Value) -> Value:
        return emitter.is_zero(lanes)

    return types.boolean(lanes), make_code_generator(emit_ir)


@intrinsic
def is_full(_: Value, lanes: Value) -> Value:
    def emit_ir(emitter: Emitter, lanes: Value) -> Value:
        return emitter.is_zero(emitter.builder.not_(lanes))

    return types.boolean(lanes), make_code_generator(emit_ir)


@intrinsic
def store_vectors(_: Value, table: Value, vectors: Value) -> Value:
    def emit_ir(emitter: Emitter, table: Value, vectors: Value) -> None:
        for row_index, value in enumerate(vectors):
            emitter.builder.store(value, emitter.get_row_pointer(table, WORD(row_index)), align=8)

    return types.void(table, vectors), make_code_generator(emit_ir)


@intrinsic
def copy_row_with_complement(
    _: Value, source: Value, row: Value, table: Value, complement_row: Value
) -> Value:
    """Copy `source[row]` to `table[row]`, and its complement to `table[complement_row]`."""

    def emit_ir(
        emitter: Emitter, source: Value, row: Value, table: Value, complement_row: Value
    ) -> None:
        value = emitter.load_row(source, row)
        emitter.builder.store(value, emitter.get_row_pointer(table, row), align=8)
        emitter.builder.store(
            emitter.builder.not_(value), emitter.get_row_pointer(table, complement_row), align=8
        )

    return types.void(source, row, table, complement_row), make_code_generator(emit_ir)


@intrinsic
def prefetch_row(_: Value, table: Value, row: Value) -> Value:
    """Prefetch `table[row]` into the L2 cache. An out-of-bounds `row` is harmless."""

    def emit_ir(emitter: Emitter, table: Value, row: Value) -> None:
        read_flag, locality, cache_type = (ir.IntType(32)(flag) for flag in (0, 2, 1))
        address = emitter.builder.bitcast(emitter.get_row_pointer(table, row), cgutils.voidptr_t)
        emitter.call_intrinsic(
            "llvm.prefetch.p0", ir.VoidType(), address, read_flag, locality, cache_type
        )

    return types.void(table, row), make_code_generator(emit_ir)


@intrinsic
def compute_hamming_distance(
    _: Value, left: Value, i: Value, right: Value, j: Value, word_count: Value
) -> Value:
    """Return the Hamming distance between `left[i]` and `right[j]`.

    `word_count` must be a multiple of WORDS.
    """

    def emit_ir(
        emitter: Emitter, left: Value, i: Value, right: Value, j: Value, word_count: Value
    ) -> Value:
        builder = emitter.builder
        vector_count = builder.udiv(word_count, WORD(WORDS))
        total = cgutils.alloca_once_value(builder, ZERO)
        builder.store(ZERO, total)
        with cgutils.for_range(builder, vector_count) as loop:
            a = emitter.load_row(left, builder.add(builder.mul(i, vector_count), loop.index))
            b = emitter.load_row(right, builder.add(builder.mul(j, vector_count), loop.index))
            bit_counts = emitter.call_intrinsic(
                f"llvm.ctpop.v{WORDS}i64", VECTOR, builder.xor(a, b)
            )
            builder.store(builder.add(builder.load(total), bit_counts), total)
        return emitter.call_intrinsic(
            f"llvm.vector.reduce.add.v{WORDS}i64", WORD, builder.load(total)
        )

    return types.int64(left, i, right, j, word_count), make_code_generator(emit_ir)


@intrinsic
def count_set_bits(_: Value, word: Value) -> Value:
    return types.int64(word), make_code_generator(lambda emitter, word: emitter.builder.ctpop(word))


@intrinsic
def count_trailing_zeros(_: Value, word: Value) -> Value:
    """Return the index of the lowest set bit of `word`, which must be nonzero."""
    return types.int64(word), make_code_generator(
        lambda emitter, word: emitter.builder.cttz(word, ir.IntType(1)(1))
    )
