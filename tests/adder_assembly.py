"""Print the assembly of the kernel's carry-save adder. Arguments: TARGET_TRIPLE CPU_FEATURES."""

import sys

from llvmlite import binding, ir
from numba import types
from numba.core.registry import cpu_target

from glyphscope.utils import jit

triple, features = sys.argv[1:]
jit.CPU_FEATURES = features

from glyphscope.search import simd  # noqa: E402  (reads CPU_FEATURES on import)

context = cpu_target.target_context
numba_types = (
    types.UniTuple(simd.VECTOR_NUMBA_TYPE, 8),
    types.uint64[::1],
    types.uint16[::1],
    types.int64,
)
signature, generate_code = simd.add_table_rows.__wrapped__(None, *numba_types)

module = ir.Module()
module.triple = triple
llvm_types = [context.get_value_type(numba_type) for numba_type in numba_types]
function = ir.Function(module, ir.FunctionType(llvm_types[0], llvm_types), "step")
builder = ir.IRBuilder(function.append_basic_block())
builder.ret(generate_code(context, builder, signature, function.args))

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(triple).create_target_machine(features=features, opt=3)
print(machine.emit_assembly(binding.parse_assembly(str(module))))
