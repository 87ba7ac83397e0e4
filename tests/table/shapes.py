"""Creation, and operations that rearrange elements."""

from table.rows import FLOATS, NUMBERS, ONCE, lines, rows

ROWS = [
    *rows("""
        zeros((2, 3), D), ones(3, dtype=D), full((2, 2), 1, D), zeros((), D), ones((0, 2), D)
        zeros_like(t), ones_like(a), full_like(a, 1), zeros_like(a, dtype=int8), full_like(a, 2, float16)
        full((2, 4), v), full_like(a, c), empty((2,), D).shape, empty_like(a).shape
        eye(3, dtype=D), eye(2, 4, 1, D), eye(3, 2, -5, D), eye(0, dtype=D), identity(2, D)
        tri(3, dtype=D), tri(2, 4, 1, D), tril(a), triu(x, 1), tril(t, k=-1)
        reshape(t, (2, -1)), a.reshape(12), x.reshape(4, 6), s.reshape(1, 1), reshape(z, (2, 0))
        flatten(t), flatten(x, 1), x.flatten(0, -2), flatten(s) -> t.ravel(), x.reshape(2, 12), x.reshape(6, 4), s[None]
        unflatten(x, -1, (2, -1)), unflatten(t, 0, (1, 3)) -> x.reshape(2, 3, 2, 2), t[None]
        squeeze(c), squeeze(c[None], (0, -1)), c.squeeze(1), expand_dims(a, -1), expand_dims(a, (0, 2))
        transpose(x), transpose(x, (1, -1, 0)), x.transpose(2, 0, 1), x.transpose((0, 2, 1)), x.T, x.mT
        permute_dims(x, (2, 0, 1)), matrix_transpose(x), swapaxes(x, 0, -1), moveaxis(x, 0, -1), x.swapaxes(1, 0)
        broadcast_to(c, (2, 3, 4)), broadcast_to(s, (0,)), broadcast_arrays(c, v, s)
        atleast_1d(s), atleast_2d(v), atleast_3d(v), atleast_3d(a), atleast_2d(s, x)
        concatenate([a, t]), concatenate((a, c), -1), concatenate([a, v], None), concat([z, a])
        concatenate([a, m]), stack([a, t]), stack([v, v, v], -1), stack([s, s])
        split(a, 2, 1), split(w, [2, 5]), split(w, [-2, 9]), unstack(x, axis=1)
        flip(x), flip(x, 1), flip(t, (0, -1))
        roll(a, 5), roll(t, -1, 0), roll(x, (1, 2), (0, 2)), roll(a, 1, (0, 1)), roll(z, 1, 0)
        repeat(a, 2), repeat(t, 3, 0), repeat(a, 0, -1), tile(a, 2), tile(v, (2, 1, 2)), tile(x, (2, 1))
        pad(a, 1), pad(t, (1, 2), constant_values=1), pad(a, [(0, 1), (2, 0)]), pad(v, (1,)), pad(a, [(1, 2)])
        pad(a, (2, 5), "edge"), pad(t, (2, 7), "reflect"), pad(a, (5, 1), mode="symmetric")
        diag(v), diag(v, -2), diag(a, 1), diagonal(x), diagonal(x, -1, 2, 1), t.diagonal(1), diagonal(a, 9)
        meshgrid(v, w), meshgrid(v, w, v, indexing="ij"), meshgrid(v, w, sparse=True)
        as_strided(w, (3, 2), (2, 1), 1), as_strided(t, (2, 2), (1, -1), 5), as_strided(a) -> w[1:].reshape(3, 2), t.ravel()[[[5, 4], [6, 5]]], a
        depends(a, b), depends([a, v], [w]) -> a, a, v
        a.split(2, axis=1), v.diag(1), x.moveaxis(0, 2) -> split(a, 2, 1), diag(v, 1), moveaxis(x, 0, 2)
    """),
    *rows("arange(5, dtype=D), arange(2, 11, 3, D), arange(3, 3, dtype=D)", NUMBERS[:-1]),
    *rows(
        "linspace(1, 4, 7, dtype=D), linspace(0, 1, 4, False, D), linspace(2, 3, 1, dtype=D) -> linspace(1, 4, 7), arange(4) / 4, array([2])",
        FLOATS,
    ),
    *rows(
        """
        arange(4), arange(1.0, 3), arange(5, 0, -2), arange(0, 1, 0.25), arange(5, 0), arange(3, step=2)
        arange(2**40, 2**40 + 3), arange(stop=3), arange(0, 3, inf), arange(0.5, 5, 1.5, int32) -> mlx
        linspace(0, 1), linspace(0, 1, 0), linspace(0, 10, 4, dtype=int32)
        zeros(2), ones([1, 2]), full(2, 1), full(2, 1.5), full(2, True), eye(2), tri(2), identity(1)
        bartlett(6), blackman(6), hamming(5), hanning(5), hanning(1), hamming(0), hanning(-1)
        broadcast_shapes((3, 1), (4,), ()), broadcast_to(2, (2,))
    """,
        ONCE,
    ),
]

INVALID = lines("""
    zeros(-1)
    zeros((2, 2), "float32")
    full((2, 2), v)
    full(2, 300, uint8)
    arange(0, 1, 0)
    arange(0, inf)
    arange(nan)
    arange(0, 1, nan)
    arange(3, dtype=bool_)
    linspace(0, 1, -1)
    eye(-1)
    identity(-1)
    tril(v)
    reshape(a, (5,))
    reshape(a, (-1, -1))
    reshape(z, (0, -1))
    flatten(x, 2, 1)
    flatten(x, 3)
    unflatten(a, 0, (2, 2))
    unflatten(a, 2, (1,))
    unflatten(a, 0, ())
    squeeze(a, 0)
    squeeze(c, 2)
    squeeze(c, (1, 1))
    expand_dims(a, 3)
    expand_dims(a, (0, 0))
    transpose(a, (0,))
    transpose(a, (0, 0))
    transpose(a, (0, 2))
    matrix_transpose(v)
    swapaxes(a, 0, 2)
    moveaxis(a, 2, 0)
    broadcast_to(a, (4,))
    broadcast_arrays(a, w)
    broadcast_shapes((2,), (3,))
    broadcast_shapes()
    concatenate([])
    concatenate([a, v])
    concatenate([a, c])
    concatenate([a, a], 2)
    concatenate([s, s])
    stack([])
    stack([a, c])
    stack([a, a], 3)
    split(a, 2)
    split(a, 0)
    split(a, 2, 2)
    split(a, [1], 2)
    unstack(s)
    flip(a, 2)
    roll(a, 1, 2)
    repeat(a, -1)
    repeat(a, 2, 2)
    tile(a, -1)
    pad(a, -1)
    pad(a, 1, "other")
    pad(a, [(1, 1)] * 3)
    diag(x)
    diagonal(v)
    diagonal(a, 0, 0, 0)
    diagonal(a, 0, 0, 2)
    meshgrid(v, indexing="other")
    as_strided(a, (-1,), (1,))
""")
