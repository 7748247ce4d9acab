"""SIMD vectors of float32 and their intrinsics, for numba kernels. LLVM lowers them for the host processor.

Rows of topics or programs are too short for LLVM's loop vectoriser, whose remainder loops would dominate. A vector has
`LANES` lanes by default. For another multiple of 8, a kernel takes a tuple `lanes` of that length: the length is part
of the tuple's type, so numba compiles and caches the kernel once for each.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
_INDEX = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, n_lanes: int) -> None:
        # LLVM scalarises a vector whose length is not a power of 2, so a vector is a struct of parts.
        self.parts = [ir.VectorType(ir.FloatType(), min(LANES, n_lanes - start)) for start in range(0, n_lanes, LANES)]
        super().__init__(f"cytostate_vector_{n_lanes}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.LiteralStructType(kind.parts))


_vector = _VectorType(LANES)


def _emit_broadcast(builder: Any, value: Any, n_lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, n_lanes)(None), value, _INDEX(0))
    return _emit_shuffle(builder, first, first, [0] * n_lanes)


def _emit_shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INDEX, len(lanes)), list(lanes)))


def _emit_pointer(context: Any, builder: Any, signature: Any, args: Any, pointee: Any, start: int = 0) -> Any:
    """Emit a pointer to flat index ``args[1] + start`` of the array ``args[0]``."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [builder.add(args[1], args[1].type(start))]), pointee.as_pointer())


def _emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    parts = [
        builder.load(_emit_pointer(context, builder, signature, args, part, i * LANES), align=4, typ=part)
        for i, part in enumerate(signature.return_type.parts)
    ]
    return cgutils.pack_struct(builder, parts)


def _make_lanewise_emitter(emit_part: Callable[..., Any]) -> Callable[..., Any]:
    """Return a code generator that applies ``emit_part(builder, *operands)`` to each part. Scalars are broadcast."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def emit_operand(arg: Any, i: int, part: Any) -> Any:
            is_scalar = isinstance(arg.type, ir.FloatType)
            return _emit_broadcast(builder, arg, part.count) if is_scalar else builder.extract_value(arg, i)

        parts = enumerate(signature.return_type.parts)
        results = [emit_part(builder, *(emit_operand(arg, i, part) for arg in args)) for i, part in parts]
        return cgutils.pack_struct(builder, results)

    return emit_code


def _emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


@intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Load the vector at flat index `offset` of a float32 array."""
    return _vector(array, types.intp), _emit_load


@intrinsic
def load_lanes(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Load like `load_vector`, with ``len(lanes)`` lanes."""
    return _VectorType(len(lanes))(array, types.intp, lanes), _emit_load


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store a vector at flat index `offset` of a float32 array."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for i, part in enumerate(vector.parts):
            pointer = _emit_pointer(context, builder, signature, args, part, i * LANES)
            builder.store(builder.extract_value(args[2], i), pointer, align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), emit_code


@intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with the float32 `value` in every lane."""
    return _vector(types.float32), _make_lanewise_emitter(lambda _, part: part)


@intrinsic
def multiply_vectors(_: Any, a: Any, b: Any) -> Any:
    """Return ``a * b``. `a` may be a scalar."""
    first = a if isinstance(a, _VectorType) else types.float32
    return b(first, b), _make_lanewise_emitter(lambda builder, x, y: builder.fmul(x, y, flags=["contract"]))


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``. `a` may be a scalar."""
    return b(a if isinstance(a, _VectorType) else types.float32, b, b), _make_lanewise_emitter(_emit_multiply_add)


@intrinsic
def clip_negative(_: Any, vector: Any) -> Any:
    """Return ``max(vector, 0)``."""

    def emit_part(builder: Any, part: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", part, part.type(None)), part, part.type(None))

    return vector(vector), _make_lanewise_emitter(emit_part)


@intrinsic
def count_lanes_below_or_equal(_: Any, vector: Any, limit: Any) -> Any:
    """Count the lanes in which ``vector <= limit``."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_below = builder.fcmp_ordered("<=", *(builder.extract_value(arg, 0) for arg in args))
        return builder.ctpop(builder.zext(builder.bitcast(is_below, ir.IntType(LANES)), ir.IntType(64)))

    return types.uint64(_vector, _vector), emit_code


@intrinsic
def store_lane_sums(_: Any, array: Any, offset: Any, vectors: Any) -> Any:
    """Store the sum of the lanes of each of four vectors, from flat index `offset` of a float32 array on."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def add_shuffles(a: Any, b: Any, lanes: Any, shift: int) -> Any:
            halves = (_emit_shuffle(builder, a, b, [lane + step for lane in lanes]) for step in (0, shift))
            return builder.fadd(*halves, flags=["contract"])

        def fold_to_eight_lanes(vector: Any) -> Any:
            parts = (builder.extract_value(vector, i) for i in range(len(vectors.dtype.parts)))
            folded = [part if part.type.count == 8 else add_shuffles(part, part, range(8), 8) for part in parts]
            return reduce(partial(builder.fadd, flags=["contract"]), folded)

        # A transposing sum. Only the last shuffle crosses the 128-bit halves of a register, which is slower.
        a, b, c, d = (fold_to_eight_lanes(builder.extract_value(args[2], i)) for i in range(4))
        pairs = (add_shuffles(x, y, (0, 8, 1, 9, 4, 12, 5, 13), 2) for x, y in ((a, b), (c, d)))
        halves = add_shuffles(next(pairs), next(pairs), (0, 1, 8, 9, 4, 5, 12, 13), 2)
        sums = add_shuffles(halves, halves, range(4), 4)
        builder.store(sums, _emit_pointer(context, builder, signature, args, sums.type), align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, vectors), emit_code


def _make_tile_intrinsic(*, scatter: bool) -> Any:
    """Return the inner loop of a sparse x dense product, on a tile of columns that stays in vector registers."""

    def infer_signature(_: Any, entries: Any, source: Any, out: Any, row: Any, column: Any, width: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
            vector = ir.VectorType(context.get_value_type(out.dtype), LANES)
            data, indices, start, stop = cgutils.unpack_tuple(builder, args[0])
            data = context.make_array(entries[0])(context, builder, data).data
            indices = context.make_array(entries[1])(context, builder, indices).data
            arrays = [context.make_array(signature.args[i])(context, builder, args[i]) for i in (1, 2)]
            by_row, by_index = arrays if scatter else arrays[::-1]

            def emit_tile_pointers(array: Any, row_index: Any) -> list[Any]:
                offset = builder.add(builder.mul(row_index, builder.extract_value(array.shape, 1)), args[4])
                first = builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())
                return [builder.gep(first, [cgutils.int32_t(i)]) for i in range(width.literal_value // LANES)]

            row_tile = emit_tile_pointers(by_row, args[3])
            registers = [cgutils.alloca_once_value(builder, builder.load(part, align=4)) for part in row_tile]
            with cgutils.for_range(builder, stop, start=start) as loop:
                indexed_tile = emit_tile_pointers(
                    by_index, builder.zext(builder.load(builder.gep(indices, [loop.index])), stop.type)
                )
                factor = _emit_broadcast(builder, builder.load(builder.gep(data, [loop.index])))
                for term, total in zip(
                    *((registers, indexed_tile) if scatter else (indexed_tile, registers)), strict=True
                ):
                    operands = (builder.load(pointer, align=4) for pointer in (term, total))
                    builder.store(_emit_multiply_add(builder, factor, *operands), total, 4)
            if not scatter:
                for part, pointer in zip(registers, row_tile, strict=True):
                    builder.store(builder.load(part), pointer, align=4)

        return types.void(entries, source, out, types.intp, types.intp, width), emit_code

    return intrinsic(prefer_literal=True)(infer_signature)


# Both take (entries, source, out, row, column, width): `entries` is (data, indices, start, stop), the arrays are
# C-contiguous and equally wide, and `width` is a constant multiple of LANES.
# On the columns from `column` on, for each entry:
gather_tile = _make_tile_intrinsic(scatter=False)  # out[row] += value * source[index]
scatter_tile = _make_tile_intrinsic(scatter=True)  # out[index] += value * source[row]
