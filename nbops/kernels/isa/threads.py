"""Thread and block indices, barriers and warp shuffles."""

from llvmlite import ir

from nbops.kernels.isa.lowering import Value, asm, primitive
from nbops.llvm.instructions import Builder, assemble, call, split
from nbops.llvm.scalars import BYTE, DOUBLE, WORD


def _special(builder: Builder, name: str) -> ir.Value:
    return call(builder, f"llvm.nvvm.read.ptx.sreg.{name}", WORD)


@primitive
def thread_index(builder: Builder) -> ir.Value:
    return _special(builder, "tid.x")


@primitive
def block_index(builder: Builder) -> ir.Value:
    return _special(builder, "ctaid.x")


@primitive
def block_count(builder: Builder) -> ir.Value:
    return _special(builder, "nctaid.x")


@primitive
def since_sm80(builder: Builder) -> ir.Value:
    """Whether the target is sm_80 or later. NVVM drops the code for the other case."""
    query = builder.module.globals.get("nbops_arch_query")
    if query is None:
        text = bytearray(b"__CUDA_ARCH\0")
        query = ir.GlobalVariable(builder.module, ir.ArrayType(BYTE, len(text)), "nbops_arch_query")
        query.initializer, query.global_constant = query.value_type(text), True
        query.linkage = "private"
    arch = call(builder, "__nvvm_reflect", WORD, query.gep([WORD(0), WORD(0)]))
    return builder.icmp_unsigned(">=", arch, WORD(800))


@primitive
def barrier(builder: Builder, name: int, threads: int) -> None:
    """Wait until ``threads`` threads of the block have reached the barrier with this number."""
    asm(builder, f"bar.sync {name}, {threads};")


@primitive
def sync_warp(builder: Builder) -> None:
    asm(builder, "bar.warp.sync 0xffffffff;")


@primitive
def shuffle_xor(builder: Builder, values: Value, distance: Value) -> Value:
    """``__shfl_xor_sync``: the vector, or tuple of them, of the lane ``lane ^ distance``."""
    if isinstance(values, tuple):
        return tuple(shuffle_xor(builder, member, distance) for member in values)
    text = "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;"
    if values.type.element == DOUBLE:
        halves = "".join(text.replace("$0", half).replace("$1", half) for half in "lh")
        text = f"{{ .reg .b32 l, h; mov.b64 {{l, h}}, $1; {halves} mov.b64 $0, {{l, h}}; }}"
    lanes = split(builder, values)
    return assemble(builder, [asm(builder, text, [v, distance], [v.type])[0] for v in lanes])


def shuffle_xor_among(builder: Builder, value: ir.Value, distance: int, mask: ir.Value) -> ir.Value:
    """``shuffle_xor`` of one word, when only the lanes in ``mask`` take part."""
    return asm(builder, f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, $2;", [value, mask], [WORD])[0]
