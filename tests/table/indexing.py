"""Reading and writing by index."""

from table.rows import ALL, BOOL, NUMBERS, ONCE, REAL_NUMBERS, lines, rows

ROWS = [
    *rows("""
        x[1], x[-1, 2], x[1, 2, 3], x[:, 1], x[..., -1], x[None, 0, None], s[None], s[...], s[()]
        w[2:], w[:-2], w[::2], w[::-1], w[5:1:-2], w[9:], w[-9:9], w[3:1], t[1:, ::-3], z[:, 1]
        a[i], t[:, j], a[i, j], x[:, i, j], x[..., k], x[1, i], a[i[0]], a[i[:0]]
        assigned(a, at[1], v), assigned(t, at[:, ::-2], c), assigned(a, at[1, 2], 1), assigned(x, at[...], s)
        assigned(a, at[i[:2]], b[:2]), assigned(x, at[:, 1, j], 1), assigned(t, at[i[:2], j], s)
        assigned(a, m, 1), assigned(t, m, v), assigned(a, m[:, 0], v[None])
        take(a, i), take(t, j, 1), take(x, 1, -1), take(a, 5), take(a, i[:0], 0)
        take_along_axis(a, k, 1), take_along_axis(t, i, None), take_along_axis(a, i[None], 0)
        put_along_axis(a, k, c, 1), put_along_axis(t, k, s, axis=-1) -> put(a, k, c, 1), put(t, k, s, -1)
        slice(x, array([1, 2]), (1, 2), (2, 2, 1)) -> x[:, 1:, 2:3]
        slice_update(a, c[:2], array([1, 2]), (0, 1)) -> assigned(a, at[1:, 2:3], c[:2])
    """),
    *rows(
        """
        a.at[i].add(v), t.at[i, j].subtract(1) -> scattered(add, a, i, v), scattered(subtract, t, (i, j), 1)
        a.at[i].multiply(v), a.at[1:, ::2].add(s) -> scattered(multiply, a, i, v), scattered(add, a, at[1:, ::2], s)
    """,
        NUMBERS,
        differs=BOOL,
    ),
    *rows(
        "a.at[i].maximum(q), a.at[:, j].minimum(1) -> scattered(maximum, a, i, q), scattered(minimum, a, at[:, j], 1)",
        REAL_NUMBERS,
    ),
    *rows("a[m], t[m[:, 0]], x[:, m], a[a != a]", differs=ALL),
    *rows(
        """
        a.at[i].divide(2), a.at[0].multiply(v) -> scattered(divide, a, i, 2), scattered(multiply, a, 0, v)
        a.at[...].add(1), a.at[None].add(b), s.at[()].maximum(9) -> a + 1, a + b, 9
        x[j[:1], :, i], x[0, :, i], x[None, j[0], None, i], x[j[0], ..., None, i], x[:, None, i, ::-1]
        a[[0, 2]], a[[0, 2], [1, 3]], a[[[0], [1]], 1:], a[np.int64(1)], w[np.int8(2) :]
        assigned(x, at[None, 1, ..., 1:3], c), assigned(s, at[...], 2)
        assigned(a, at[[0, 2]], 7), assigned(a, at[0], v[None, None]), assigned(a, at[3:], 1), assigned(a, at[:], np.ones(4))
        assigned(x, at[j[:1], 1:, i[:3]], 0), assigned(a, at[i[:0]], 1), assigned(a, np.eye(3, 4) > 0, 5)
        assigned(a, True, 1), assigned(a, False, 1), assigned(i, 0, 2.5), assigned(i, at[:], v)
        put_along_axis(a, i[:3], s, None) -> assigned(a.ravel(), i[:3], s).reshape(3, 4)
    """,
        ONCE,
    ),
    *rows(
        """
        a[np.array([1, 0])], w[i[0] : 5], w[: array(3) : array(2)], w[-(2**40) : 2**40], a[True]
        assigned(x, at[0, :, i[:2]], a[:2, :3]), assigned(a, at[0], [1, 2, 3, 4])
        K.astype(uint8) == -1, K.astype(uint8) < 300 -> K == -1, K < 300
    """,
        ONCE,
        differs=ALL,
    ),
]

INVALID = lines("""
    a[0, 0, 0]
    s[0]
    a[..., ...]
    a[1.0]
    a["text"]
    a[v]
    a[0.5:]
    a[i, k]
    assigned(a, at[0], w)
    assigned(a, at[0, 0, 0], 1)
    assigned(a, at[i], w)
    assigned(a, at[0], b)
    assigned(a, m[:2], 1)
    assigned(a, v, 1)
    assigned(j, 0, 300)
    a.at.add(1)
    a.at[i].add(w)
    take(a, v)
    take(a, i, 2)
    take(z, i, 0)
    take_along_axis(a, i, 1)
    take_along_axis(a, k, 2)
    put_along_axis(a, i, s, 1)
    put_along_axis(a, k, w, 1)
    slice(a, array([0]), (0, 1), (1, 1))
    slice(a, array([0]), (0,), (1,))
    slice(a, array([0.0]), (0,), (1, 1))
    slice_update(a, c, array([0]), (2,))
""")
