"""Even, compact groups of points: farthest-point sampling, then Lloyd's relaxation.

Points and centres lie on a grid of whole numbers, so that every sum and product is exact and the
result is the same on any machine. A checkpoint is refused if even one point changes its group.
"""

import numpy as np

from meds_lightning.arrays import Array, Ints

_GRID = 2**20
_MAX_ROUNDS = 30
_DISTANCES_AT_ONCE = 1 << 17


def cluster(points: Array, n_groups: int, first: int) -> Ints:
    """Each point's group. No group is empty. The sampling starts from the point `first`."""
    points = np.asarray(points, np.float64) - points.min(0)
    points = np.round(points / (points.max() or 1) * _GRID)
    anchors = _farthest_points(points, n_groups, first)
    groups = _assign(points, points[anchors], anchors)
    for _ in range(_MAX_ROUNDS):
        sums = np.stack([np.bincount(groups, axis) for axis in points.T], axis=1)
        centres = np.round(sums / np.bincount(groups)[:, None])
        by_distance = np.lexsort((np.square(points - centres[groups]).sum(1), groups))
        anchors = by_distance[np.searchsorted(groups[by_distance], np.arange(n_groups))]
        previous = groups
        groups = _assign(points, centres, anchors)
        if np.array_equal(previous, groups):
            break
    return groups


def _farthest_points(points: Array, n: int, first: int) -> Ints:
    chosen = [first]
    distance = np.full(len(points), np.inf)
    axes = np.ascontiguousarray(points.T)
    while len(chosen) < n:
        np.minimum(distance, np.square(axes - points[chosen[-1], :, None]).sum(0), out=distance)
        distance[chosen[-1]] = -1  # Never again, even where points coincide.
        chosen.append(int(distance.argmax()))
    return np.array(chosen)


def _assign(points: Array, centres: Array, anchors: Ints) -> Ints:
    """Each point's nearest centre, except that every group keeps its anchor point."""
    # One product gives |centre|^2 - 2 point.centre, which orders the centres as the distance does.
    terms = np.vstack([-2 * centres.T, np.square(centres).sum(1)])
    lifted = np.column_stack([points, np.ones(len(points))])
    parts = np.array_split(lifted, len(points) * len(centres) // _DISTANCES_AT_ONCE + 1)
    groups = np.concatenate([(part @ terms).argmin(1) for part in parts])
    groups[anchors] = np.arange(len(centres))
    return groups
