"""Naive float64 readings of the definitions. They share no code with the package."""

import numpy as np
from numpy.linalg import norm


def distances(x):
    return np.array([((x - row) ** 2).sum(axis=1) for row in x])


def clip_to(v, radius):
    return v if norm(v) <= radius else v * (radius / norm(v))


def lowest(values, count):
    return sorted(range(len(values)), key=lambda i: (values[i], i))[:count]


def nearest_mean(x, centre, count):
    columns = zip(x.T, centre, strict=True)
    return np.array([column[lowest(abs(column - c), count)].mean() for column, c in columns])


def krum_scores(pairs, neighbors):
    return [np.sort(np.delete(row, i))[:neighbors].sum() for i, row in enumerate(pairs)]


def mean(x, f):
    return x.mean(axis=0)


def total(x, f):
    return x.sum(axis=0)


def median(x, f):
    return np.median(x, axis=0)


def trimmed_mean(x, f):
    return np.sort(x, axis=0)[f : len(x) - f].mean(axis=0)


def krum(x, f, less=2):
    return x[lowest(krum_scores(distances(x), len(x) - f - less), 1)[0]]


def multi_krum(x, f):
    return x[lowest(krum_scores(distances(x), len(x) - f - 2), len(x) - f)].mean(axis=0)


def bulyan(x, f):
    pairs, left, chosen = distances(x), list(range(len(x))), []
    for _ in range(len(x) - 2 * f):
        scores = krum_scores(pairs[np.ix_(left, left)], max(1, len(left) - f - 2))
        chosen.append(left.pop(lowest(scores, 1)[0]))
    kept = x[sorted(chosen)]
    return nearest_mean(kept, np.median(kept, axis=0), len(x) - 4 * f)


def geometric_median(x, f):
    z = np.median(x, axis=0)
    for _ in range(100):
        b = 1 / np.maximum(1e-6, norm(x - z, axis=1))
        z, last = b @ x / b.sum(), z
        if norm(z - last) < 1e-6 * max(norm(z), 1e-6):
            break
    return z


def centered_clipping(x, f, v=0.0, tau=None, steps=1):
    for _ in range(steps):
        radius = np.median(norm(x - v, axis=1)) if tau is None else tau
        v = v + np.mean([clip_to(row - v, radius) for row in x], axis=0)
    return v


def nnm(x, f):
    return np.array([x[sorted(lowest(row, len(x) - f))].mean(axis=0) for row in distances(x)])


def clip(x, f, radius=None):
    radius = np.median(norm(x, axis=1)) if radius is None else radius
    return np.array([clip_to(row, radius) for row in x])


def then(stage, rule):
    return lambda x, f: rule(stage(x, f), f)


RULES = {
    "mean": mean,
    "sum": total,
    "median": median,
    "trimmed_mean": trimmed_mean,
    "krum": krum,
    "krum(neighbors='n-f-1')": lambda x, f: krum(x, f, less=1),
    "multi_krum": multi_krum,
    "bulyan": bulyan,
    "geometric_median": geometric_median,
    "centered_clipping": centered_clipping,
    "centered_clipping(tau=2, steps=3)": lambda x, f: centered_clipping(x, f, tau=2, steps=3),
    "nnm+trimmed_mean": then(nnm, trimmed_mean),
    "nnm+geometric_median": then(nnm, geometric_median),
    "nnm+krum": then(nnm, krum),
    "clip+mean": then(clip, mean),
    "clip(norm=1.5)+median": then(lambda x, f: clip(x, f, 1.5), median),
}
