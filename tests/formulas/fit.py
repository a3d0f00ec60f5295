"""Fits the coefficients in `_math/elementary.py`, by Remez's exchange in 60 digits.

python -m tests.formulas.fit
"""

from itertools import groupby

import mpmath as mp
import numpy as np


def fit(function, weight, points, above, below):
    """P / Q of these degrees, exact at 0, with the least largest relative error over `weight`."""
    values = [function(x) for x in points]
    at_zero, count = function(mp.mpf(0)), above + below + 1
    picked = [round((len(points) - 1) * (n + 0.5) / count) for n in range(count)]
    q = [1]
    for _ in range(12):
        rows = [
            [x**k for k in range(1, above + 1)]
            + [-f * x**k for k in range(1, below + 1)]
            + [(-1) ** n * mp.sign(x) * f * weight(x) * mp.polyval(q[::-1], x)]
            for n, (x, f) in enumerate((points[i], values[i]) for i in picked)
        ]
        solved = list(mp.lu_solve(rows, [values[i] - at_zero for i in picked]))
        p, q = [at_zero, *solved[:above]], [1, *solved[above:-1]]
        errors = [
            (mp.polyval(p[::-1], x) / mp.polyval(q[::-1], x) / f - 1) / weight(x) * mp.sign(x)
            for x, f in zip(points, values, strict=True)
        ]
        humps = groupby(range(len(points)), lambda i, errors=errors: errors[i] > 0)
        picked = [max(hump, key=lambda i: abs(errors[i])) for _, hump in humps]
        while len(picked) > count:
            picked.pop(0 if abs(errors[picked[0]]) < abs(errors[picked[-1]]) else -1)
    return p, q, max(map(abs, errors))


def mills_ratio(a):
    return mp.ncdf(-a) / mp.npdf(a)


def main():
    mp.mp.dps = 60
    nodes = [(1 - mp.cospi((n + mp.mpf(0.5)) / 400)) / 2 for n in range(400)]
    for dtype, degree, above in (np.float32, 5, 3), (np.float64, 11, 8):
        limits = np.finfo(dtype)
        far = mp.sqrt(2 * limits.maxexp * mp.ln2)
        stretched = [3 * t / (1 + 3 / far - t) for t in nodes]
        fits = {
            "2**r": fit(lambda r: 2**r, lambda r: 1, [t - 0.5 for t in nodes], degree, 0),
            # Rounding a itself changes the tail by a² times as much.
            "Mills's ratio": fit(mills_ratio, lambda a: 1 + a * a / 2, stretched, above, above + 1),
        }
        for name, (p, q, error) in fits.items():
            print(f"{limits.dtype}, {name}: {float(error / float(limits.eps)):.2f} ε")
            for coefficients in p, q:
                print(f"({', '.join(str(dtype(float(c))) for c in coefficients)})")


if __name__ == "__main__":
    main()
