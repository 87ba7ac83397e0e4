"""Elementwise operations, casts and products."""

from table.rows import (
    ALL,
    BOOL,
    COMPLEX,
    EXACT,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    ONCE,
    REAL,
    REAL_NUMBERS,
    lines,
    rows,
)

NOT_FLOAT32 = tuple(dtype for dtype in ALL if dtype != "float32")

ROWS = [
    *rows("""
        abs(t)
        positive(a)
        sign(a)
        square(a)
        exp(a)
        sqrt(P)
        rsqrt(P) -> 1 / sqrt(P)
        reciprocal(n) -> 1 / n
        log(P)
        log2(P)
        log10(P)
        log1p(P)
        sin(a)
        cos(a)
        tan(u)
        sinh(a)
        cosh(a)
        tanh(a)
        arcsin(u)
        arccos(u)
        arctan(u)
        arcsinh(u)
        arccosh(P)
        arctanh(u)
        degrees(a) -> a * 180 / pi
        radians(a) -> a * pi / 180
        real(a), imag(a), conj(a), conjugate(t), a.real, a.imag, a.conj()
        logical_not(a)
        isnan(a), isinf(a), isfinite(a)
        stop_gradient(t), contiguous(t), contiguous(a.T, allow_col_major=True) -> t, t, a.T
        exp(s), exp(z)
        add(a, b)
        add(t, v), add(c, v), add(s, a), add(z, v)
        subtract(a, t)
        multiply(a, c)
        divide(a, n)
        power(P, K)
        equal(a, t), not_equal(a, a)
        less(a, b), less_equal(a, a), greater(a, v), greater_equal(c, a)
        maximum(a, b), minimum(a, c)
        logical_and(a, b), logical_or(a, c), logical_xor(a, v)
        where(m, a, v), where(c, 1, t), where(True, a, 2.5)
        a + 2, 2 + a, a * 2.5, a / 2, 2 / n, True * a, a + 1j
        P ** 2, 2 ** K, P ** 0.5
        a == 1, a != 1.5, a < 2, a <= 2, 1 > a, 1 >= a
        isclose(a, a), isclose(a, b, 0.3, 0.3, equal_nan=True), allclose(a, b), allclose(a, a)
        array_equal(a, a), array_equal(a, b, equal_nan=True), array_equal(a, v)
    """),
    *rows(
        """
        negative(a), -t, +a
        round(a), round(a, 1), a.round(-1)
    """,
        NUMBERS,
    ),
    *rows(
        """
        floor(a), ceil(a), trunc(a)
        expm1(a)
        erf(a) -> special.erf(a)
        erfinv(u) -> special.erfinv(u)
        sigmoid(a) -> special.expit(a)
        arctan2(a, n)
        logaddexp(a, b)
        isposinf(a), isneginf(a)
        remainder(a, n), a % 3, 7 % n
        divmod(a, n)
        clip(a, 1, 3), clip(a, None, v), clip(a, c, None), clip(a, 0.5, 2.5)
    """,
        REAL,
    ),
    *rows(
        """
        lgamma(abs(n)), digamma(abs(n)) -> special.gammaln(abs(n) * 1.0), special.digamma(abs(n) * 1.0)
        erfc(a), i0(t), i1(a) -> special.erfc(a * 1.0), special.i0(t * 1.0), special.i1(a * 1.0)
        hypot(a, v), copysign(t, n), nextafter(a, n) -> hypot(a, v), copysign(t, n), nextafter(a * 1.0, n)
        xlogy(a, abs(n)) -> special.xlogy(a * 1.0, abs(n))
    """,
        REAL_NUMBERS,
        differs=ALL,
    ),
    *rows(
        """
        isnan(a / K * K), isposinf(n / (K - K)), isneginf(n / (K - K)), isfinite(n / (K - K))
        maximum(log(a), b), minimum(b, log(a))
    """,
        FLOATS,
    ),
    *rows(
        """
        bitwise_and(a, b), bitwise_or(a, c), bitwise_xor(a, v), a & 3, a | 1, a ^ b
        left_shift(a, K), right_shift(a, K), a << 2, a >> 1
    """,
        EXACT,
    ),
    *rows("bitwise_invert(a), ~t", INTEGERS),
    *rows("bitwise_invert(a), ~t -> 1 - a, 1 - t", BOOL),
    *rows(
        """
        add(1, 2), add(1, 2.5), multiply(True, False), divide(1, 2), exp(1), maximum(1, 2.0), where(1, 2, 3.0)
        acos(u), acosh(P), asin(u), asinh(a), atan(a), atanh(u), atan2(a, n), pow(P, a)
        bitwise_left_shift(j, 2), bitwise_right_shift(j, 1)
        a.abs(), a.square(), P.sqrt(), P.rsqrt(), n.reciprocal(), a.exp(), a.sin(), a.cos() -> mlx
        P.log(), P.log2(), P.log10(), P.log1p() -> mlx
        a + np.float32(2), a * np.arange(4.0)
    """,
        ONCE,
    ),
    # Casts, and promotion with every other dtype.
    *[row for dtype in ALL for row in rows(f"astype(P, {dtype}), P + K.astype({dtype}) -> mlx")],
    *rows("""
        K.astype(float32), K.astype(int32), K.astype(bool_), K.astype(float16) -> real(K), real(K) // 1, K != 0, real(K)
        view(a, uint8).view(D), t.view(int8).view(D) -> a, t
        view(a, uint16), view(t, int32) -> mlx
    """),
    *rows(
        """
        matmul(x, y), a @ q, t @ v, v @ q, v @ v, a @ y
        t.T @ a, x.swapaxes(1, 2) @ t, z @ q, z.T @ z
        long @ long.T
        addmm(v, a, q), addmm(c, t, q, 2.0, -0.5), addmm(s, v, v, beta=2.0) -> v + a @ q, 2 * t @ q - c / 2, 2 * s + v @ v
        inner(a, b), inner(v, x), inner(s, a)
        tensordot(a, b), tensordot(x, q, 1), tensordot(x, y, [[0, 2], [0, 1]]), tensordot(v, w, 0)
        einsum("ij,kj->ik", a, b), einsum("bij,bjk", x, y), einsum("...j,j->...", x, v)
        einsum("ij,jk,kl->li", a, q, q), einsum("ii", q), einsum("ii->i", q), einsum("i,j->ji", v, w)
    """,
        INEXACT,
        differs=EXACT,
    ),
    *rows("matmul(x, y), t @ v", INTEGERS, differs=EXACT),
    *rows(
        """
        outer(v, w), outer(a, v)
        kron(a, c), kron(v, x)
        vecdot(a, b), vecdot(x, x), vecdot(a, t, axis=0)
    """,
        NUMBERS,
    ),
    *rows(
        """
    """,
        FLOATS,
    ),
    *rows(
        """
        nan_to_num(a)
    """,
        ALL,
        differs=("float64", *COMPLEX),
    ),
    *rows(
        """
        nan_to_num(n / (K - K), 1, 2, -3), nan_to_num((K - K) / 0, nan=5) -> where(n > 0, 2, -3), K * 0 + 5
    """,
        FLOATS,
        differs=("float64", *COMPLEX),
    ),
    *rows(
        """
        nan_to_num(n / (K - K)) -> mlx
    """,
        ("float16", "bfloat16", "float32"),
        differs=("float64", *COMPLEX),
    ),
    *rows(
        """
        floor_divide(a, n), a // 2, 7 // n
    """,
        REAL,
        differs=COMPLEX,
    ),
    *rows(
        """
        isclose(log(a), log(a), equal_nan=True), array_equal(log(a), log(a)), isclose(n / 0, P / 0)
    """,
        FLOATS,
        differs=COMPLEX,
    ),
    *rows(
        """
        gather_mm(x, y, array([1, 0, 1]), array([0, 0, 1])) -> x[[1, 0, 1]] @ y[[0, 0, 1]]
    """,
        FLOATS,
        differs=NOT_FLOAT32,
    ),
    *rows(
        """
        gather_mm(a, y, rhs_indices=array([[0], [1]]), sorted_indices=True), gather_mm(x, y) -> a @ y[:, None], x @ y
    """,
        FLOATS,
        differs=NOT_FLOAT32,
    ),
    *rows(
        """
        block_masked_mm(tiles, tiles, 32, m[:2, :2], m[1:, 1:3], m[:2, 2:]) -> mlx
    """,
        FLOATS,
        differs=NOT_FLOAT32,
    ),
    *rows(
        """
        block_masked_mm(tiles[0, :40], tiles, 32, mask_lhs=a[:2, :2]), block_masked_mm(a, q) -> mlx
    """,
        FLOATS,
        differs=NOT_FLOAT32,
    ),
    *rows(
        """
        segmented_mm(a, q, array([[0, 1], [1, 4], [2, 2]])) -> stack([a[:, :1] @ q[:1], a[:, 1:] @ q[1:], 0 * a])
    """,
        FLOATS,
        differs=EXACT + COMPLEX,
    ),
    *rows(
        """
        hadamard_transform(a), hadamard_transform(tiles, 0.5) -> mlx
    """,
        FLOATS,
        differs=("float64", *COMPLEX),
    ),
]

INVALID = lines("""
    add(a, w)
    add(a, "text")
    add(a, None)
    add(a, [1])
    a + "text"
    a < None
    a.astype(uint8) + 300
    kron(a, z)
    a.astype(int32) + 2**31
    a.astype(np.float32)
    where(m, a, w)
    clip(a, None, None)
    exp()
    exp(a, a)
    exp(a, stream=3)
    view(w, complex64)
    view(s, uint8)
    a @ a
    a @ s
    x @ ones((3, 4, 2))
    addmm(w, a, q)
    inner(a, w)
    vecdot(a, w)
    tensordot(a, b, 3)
    tensordot(a, b, [[0], [1]])
    tensordot(a, b, [[0, 1], [1]])
    einsum("ij,jk", a, b)
    einsum("ijk", a)
    einsum("ij->k", a)
    einsum("ij,jk", a)
    gather_mm(x, y, a)
    block_masked_mm(a, q, 5, m)
    segmented_mm(a, q, i)
""")
