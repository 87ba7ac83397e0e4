"""Reductions, scans, sorting and searching."""

from table.rows import ALL, COMPLEX, EXACT, FLOATS, NUMBERS, ONCE, REAL, lines, rows

# Each reduction over everything, each kind of axis, a strided input, a scalar and a long row.
FORMS = "F(x), F(x, 1), F(x, axis=(0, -1), keepdims=True), F(t, -1), F(s), F(long, 1), F(z, 1)"
ARG_FORMS = "F(x), F(x, 1), F(x, axis=-1, keepdims=True), F(t, 0), F(s), F(long, 1), F(x, keepdims=True)"


def each(form, names, dtypes=ALL, reference=None):
    text = lambda name: form.replace("F", name) + (f" -> {reference.replace('F', name)}" if reference else "")
    return rows("\n".join(map(text, names.split())), dtypes)


ROWS = [
    *each(FORMS, "sum mean max min all any var std count_nonzero"),
    *each(FORMS.replace("F(long, 1)", "F(v)").replace("F(x)", "F(x, 0)"), "prod"),
    *rows(
        "logsumexp(x), logsumexp(t, -1, True) -> special.logsumexp(x), special.logsumexp(t, -1, keepdims=True)",
        REAL,
    ),
    *rows("logsumexp(long, 1), logsumexp(s) -> special.logsumexp(long, 1), s", REAL, differs=COMPLEX),
    *each(FORMS.replace(", F(z, 1)", ""), "median", REAL),
    *each(ARG_FORMS, "argmax argmin", REAL),
    *each("x.F(), x.F(1, keepdims=True)", "sum mean max min all any var std prod argmax argmin", ONCE),
    *rows("""
        sum(z, 0), prod(z, 0), all(z, 0), any(z), mean(z, 0), sum(a, ()), sum(broadcast_to(v, (5, 4)), 0)
        var(a, 0, ddof=1), std(a, 1, correction=1), a.var(ddof=2)
        minmax(x, 1, True), minmax(t) -> (x.min(1, keepdims=True), x.max(1, keepdims=True)), (t.min(), t.max())
        trace(q), trace(x, 1, 1, 2), trace(a, -1, dtype=complex64)
        cumsum(x), cumsum(x, 1), t.cumsum(-1), cumsum(z, 0), cumsum(s)
        cumprod(x, 0), K.cumprod(-1)
        cumsum(a, 1, reverse=True), cumsum(a, 0, inclusive=False) -> flip(cumsum(flip(a, 1), 1), 1), cumsum(a, 0) - a
        cumprod(a, 0, reverse=True, inclusive=False) -> exclusive(cumprod(a[::-1], 0), 0, 1)[::-1]
        cumulative_sum(a, axis=1, dtype=complex64), cumulative_prod(a, axis=0, dtype=complex64)
        cummax(x, 1), t.cummin(-1), cummax(w, reverse=True) -> maximum.accumulate(x, 1), minimum.accumulate(t, -1), maximum.accumulate(w[::-1])[::-1]
        cummax(a, 1, inclusive=False), cummin(a, inclusive=False, reverse=True) -> mlx
        sort(x), sort(t, 0), sort(x, None), sort(long), sort(z)
        argsort(x), argsort(t, 0), argsort(a, None), argsort(long) -> argsort(x, stable=True), argsort(t, 0, stable=True), argsort(a, None, stable=True), argsort(long, stable=True)
        partition(w, 3)[3], partition(x, -1, 1)[:, -1], sort(partition(a, 5, None)[:5])
        w[argpartition(w, 3)[3]], sort(take_along_axis(x, argpartition(x, 1, axis=1), 1)[:, :2], 1)
        sort(topk(long, 5)), sort(topk(x, 2, 1), 1), topk(a, 1, None), topk(a, 0) -> sort(long)[:, -5:], sort(x, 1)[:, 1:], sort(a, None)[-1:], a[:, :0]
    """),
    *rows("diff(a), diff(t, 2, 0), diff(w, 0), diff(v, 5)", NUMBERS),
    *rows(
        """
        cumsum(long, 1)
        max(log(a), 1), min(log(a), 0), sort(log(a)), median(log(a), 1)
    """,
        FLOATS,
    ),
    *rows(
        """
    """,
        FLOATS,
    ),
    *rows(
        """
        searchsorted(sort(w), a), searchsorted(sort(w), w, side="right"), searchsorted(w[:0], s)
        unique(K, 3), unique(K, 14, True, True, True), unique(w, 9, return_counts=True, fill_value=1) -> mlx
    """,
        REAL,
    ),
    *rows(
        """
        unique(K), unique(t, return_index=True, return_inverse=True, return_counts=True), unique(z)
        nonzero(K), nonzero(v), nonzero(z)
    """,
        REAL,
        differs=ALL,
    ),
    *rows("bincount(K.flatten()), bincount(K[0], P[0] / 2, minlength=6)", EXACT, differs=ALL),
    *rows(
        "histogram(w), histogram(a, 4, (-1, 3), weights=P), histogram(a, array([0, 1, 4]), density=True)",
        ("int32", "float32"),
        differs=ALL,
    ),
    *rows(
        """
        softmax(x, 1), softmax(t), softmax(long, -1, precise=True) -> special.softmax(x, 1), special.softmax(t), special.softmax(long, -1)
    """,
        FLOATS,
        differs=EXACT + COMPLEX,
    ),
    *rows(
        """
        softmax(x, (0, 2)), softmax(z, 1), softmax(s), a.logsumexp(0) -> special.softmax(x, (0, 2)), z, ones(()), special.logsumexp(a, 0)
    """,
        FLOATS,
        differs=EXACT + COMPLEX,
    ),
    *rows(
        """
        logcumsumexp(x, 1), w.logcumsumexp(reverse=True) -> logaddexp.accumulate(x, 1), logaddexp.accumulate(w[::-1])[::-1]
    """,
        FLOATS,
        differs=EXACT + COMPLEX,
    ),
    *rows(
        """
        logcumsumexp(a, 1, inclusive=False) -> exclusive(logaddexp.accumulate(a, 1), 1, -inf)
    """,
        FLOATS,
        differs=EXACT + COMPLEX,
    ),
]

INVALID = lines("""
    sum(a, 2)
    sum(a, (0, -2))
    sum(a, 1.0)
    sum([1, 2])
    mean(a, 2)
    var(a, -3)
    logsumexp(z)
    max(z)
    min(z, 0)
    minmax(z)
    median(a, 2)
    argmax(z)
    argmax(a, 2)
    argmin(a, (0, 1))
    logsumexp(a, 2)
    softmax(a, 2)
    count_nonzero(a, 2)
    cumsum(a, 2)
    cummax(a, -3)
    sort(a, 2)
    argsort(s, 1)
    partition(a, 4)
    argpartition(a, -5)
    partition(a, 0, 2)
    topk(a, 5)
    topk(a, -1)
    topk(a, 1, 2)
    trace(v)
    trace(a, 0, 1, 1)
    trace(a, 0, 0, 2)
    diff(s)
    diff(a, -1)
    diff(a, 1, 2)
    searchsorted(a, v)
    searchsorted(v, v, "middle")
    unique(a, -1)
""")
