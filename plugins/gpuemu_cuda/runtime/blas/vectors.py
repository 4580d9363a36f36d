"""Operations on vectors, and copies of vectors and matrices."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpuemu_cuda.runtime.api.copies import DEFAULT, Side, copy
from gpuemu_cuda.runtime.blas.matrices import Precision, matrix, multiply_into
from gpuemu_cuda.runtime.blas.operands import Array, Operation, Values, operation, require
from gpuemu_cuda.runtime.calls import Call
from gpuemu_cuda.runtime.exports import Int, exports


def _both(name: str) -> tuple[str, str]:
    return f"cublasS{name}", f"cublasD{name}"


def _vector(work: Operation, name: str, address: int, count: int, step: int) -> Array:
    return Array(name, address, work.dtype, (count,), (step,))


def _column(vector: Array) -> Array:
    return replace(vector, shape=(*vector.shape, 1), strides=(*vector.strides, 1))


def _row(vector: Array) -> Array:
    return replace(vector, shape=(1, *vector.shape), strides=(1, *vector.strides))


# The signatures are cuBLAS's, and read best with each operand's parameters together.
# fmt: off
@exports(*_both("gemv"), after_fault="skipped")
@operation
def gemv(
    work: Operation, handle: int, turn: Int, m: Int, n: Int,
    alpha: int, a: int, lda: Int, x: int, incx: Int, beta: int, y: int, incy: Int,
) -> None:
    rows, columns = (n, m) if turn else (m, n)
    left = matrix("A", a, work.dtype, rows, columns, lda, turn)
    if m and n:
        right, target = _column(_vector(work, "x", x, columns, incx)), _column(_vector(work, "y", y, rows, incy))
        scale, kept = work.scalar("alpha", alpha, work.dtype), work.scalar("beta", beta, work.dtype)
        multiply_into(work, Precision(work.dtype), scale, left, right, kept, target)


@exports(*_both("ger"), after_fault="skipped")
@operation
def ger(
    work: Operation, handle: int, m: Int, n: Int,
    alpha: int, x: int, incx: Int, y: int, incy: Int, a: int, lda: Int,
) -> None:
    target = matrix("A", a, work.dtype, m, n, lda)
    if m and n:
        left, right = _column(_vector(work, "x", x, m, incx)), _row(_vector(work, "y", y, n, incy))
        multiply_into(work, Precision(work.dtype), work.scalar("alpha", alpha, work.dtype), left, right, 1, target)
# fmt: on


@exports(*_both("axpy"), after_fault="skipped")
@operation
def axpy(work: Operation, handle: int, n: Int, alpha: int, x: int, incx: Int, y: int, incy: Int) -> None:
    if n > 0 and (factor := work.scalar("alpha", alpha, work.dtype)) != 0:
        target = _vector(work, "y", y, n, incy)
        added, old = work.read(_vector(work, "x", x, n, incx)), work.read(target)
        work.write(target, Values(factor * added.data + old.data, added.undefined | old.undefined))


@exports(*_both("scal"), after_fault="skipped")
@operation
def scal(work: Operation, handle: int, n: Int, alpha: int, x: int, incx: Int) -> None:
    if n > 0 and incx > 0:
        old = work.read(target := _vector(work, "x", x, n, incx))
        work.write(target, Values(work.scalar("alpha", alpha, work.dtype) * old.data, old.undefined))


@exports(*_both("copy"), after_fault="skipped")
@operation
def copy_vector(work: Operation, handle: int, n: Int, x: int, incx: Int, y: int, incy: Int) -> None:
    if n > 0:
        work.write(_vector(work, "y", y, n, incy), work.read(_vector(work, "x", x, n, incx)))


@exports(*_both("dot"), after_fault="skipped")
@operation
def dot(work: Operation, handle: int, n: Int, x: int, incx: Int, y: int, incy: Int, out: int) -> None:
    if n <= 0:
        work.give(out, 0, False, work.dtype)
        return
    left, right = work.read(_vector(work, "x", x, n, incx)), work.read(_vector(work, "y", y, n, incy))
    work.give(out, np.sum(left.data * right.data), bool((left.undefined | right.undefined).any()), work.dtype)


@exports(*_both("nrm2"), *_both("asum"), "cublasIsamax", "cublasIdamax", after_fault="skipped")
@operation
def measure(work: Operation, handle: int, n: Int, x: int, incx: Int, out: int) -> None:
    what = work.call.name[-4:]
    dtype = "int32" if what == "amax" else work.dtype
    if n <= 0 or incx <= 0:
        work.give(out, 0, False, dtype)
        return
    values = work.read(_vector(work, "x", x, n, incx))
    sizes = np.abs(values.data).astype(np.float64)
    result = (
        sizes.argmax() + 1 if what == "amax" else sizes.sum() if what == "asum" else np.hypot.reduce(sizes)
    )
    work.give(out, result, bool(values.undefined.any()), dtype)


@exports(
    *(f"cublas{verb}Matrix{when}" for verb in ("Set", "Get") for when in ("", "Async")), after_fault="skipped"
)
def move_matrix(
    call: Call, rows: Int, columns: Int, size: Int, a: int, lda: Int, b: int, ldb: Int, stream: int
) -> None:
    require(min(rows, columns) >= 0 and min(size, lda, ldb) > 0, "a size or a stride is not positive")
    copy(call, Side(b, (ldb * size,)), Side(a, (lda * size,)), (columns, rows * size), DEFAULT, stream)


@exports(
    *(f"cublas{verb}Vector{when}" for verb in ("Set", "Get") for when in ("", "Async")), after_fault="skipped"
)
def move_vector(call: Call, n: Int, size: Int, x: int, incx: Int, y: int, incy: Int, stream: int) -> None:
    move_matrix(call, 1, n, size, x, incx, y, incy, stream)
