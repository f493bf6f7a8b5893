"""SIMD intrinsics for short rows.

LLVM splits these vectors to suit any CPU. The intrinsics do not check array bounds.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

BYTE_LANE_COUNT = 64  # uint8 lanes per vector
FLOAT_LANE_COUNT = 32  # float32 lanes per vector


def _get_vector_pointer(
    context: Any, builder: Any, array_type: Any, operands: Any, vector_type: Any
) -> Any:
    array, start = operands
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), vector_type.as_pointer())


def _broadcast_scalar(builder: Any, value: Any, vector_type: Any) -> Any:
    first_lane = builder.insert_element(vector_type(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(
        first_lane, first_lane, ir.VectorType(ir.IntType(32), vector_type.count)(None)
    )


@intrinsic
def compute_threshold_mask(_: Any, pixels: Any, start: Any, level: Any) -> Any:
    """Return a mask whose bit i is `pixels.flat[start + i] > level`, for each byte lane i."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(8), BYTE_LANE_COUNT)
        loaded = builder.load(
            _get_vector_pointer(context, builder, pixels, values[:2], vector_type), align=1
        )
        is_above = builder.icmp_unsigned(
            ">", loaded, _broadcast_scalar(builder, values[2], vector_type)
        )
        return builder.bitcast(is_above, ir.IntType(BYTE_LANE_COUNT))

    return types.int64(pixels, types.int64, types.uint8), generate_code


@intrinsic
def add_scaled_vector(_: Any, sums: Any, offset: Any, terms: Any, start: Any, factor: Any) -> Any:
    """Compute `sums.flat[offset + i] += factor * terms.flat[start + i]` for each float lane i."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector_type = ir.VectorType(ir.FloatType(), FLOAT_LANE_COUNT)
        target = _get_vector_pointer(context, builder, sums, values[:2], vector_type)
        products = builder.load(
            _get_vector_pointer(context, builder, terms, values[2:4], vector_type), align=4
        )
        products = builder.fmul(products, _broadcast_scalar(builder, values[4], vector_type))
        builder.store(builder.fadd(builder.load(target, align=4), products), target, align=4)

    return types.void(sums, types.int64, terms, types.int64, types.float32), generate_code
