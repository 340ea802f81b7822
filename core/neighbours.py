"""Points of positive numbers, searched by log distance without a scan."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")

# Equal distances can differ in their last bits.
_SAME_DISTANCE = 1 + 1e-12


class Tree(Generic[Item]):
    """A level per coordinate, each sorted. A branch of the last level is a list of items."""

    __slots__ = ("branches", "keys")

    def __init__(self) -> None:
        self.keys: list[float] = []
        self.branches: list[Any] = []

    def items_at(self, point: Sequence[float]) -> list[Item]:
        """The list itself, made if it is missing."""
        node: Any = self
        for depth, key in enumerate(point, 1):
            index = bisect_left(node.keys, key)
            if index == len(node.keys) or node.keys[index] != key:
                node.keys.insert(index, key)
                node.branches.insert(index, [] if depth == len(point) else Tree())
            node = node.branches[index]
        items: list[Item] = node
        return items


def nearest_first(
    trees: Iterable[Tree[Item]], point: Sequence[float], farthest_ratio: float
) -> Iterator[tuple[float, list[Item]]]:
    """Yields the squared log2 distance and the items at it, for those within the ratio on each coordinate."""
    frontier: list[tuple[float, int, float, int, Tree[Item], int, int]] = []
    order = itertools.count()

    def reach(above: float, depth: int, tree: Tree[Item], index: int, step: int) -> None:
        if 0 <= index < len(tree.keys):
            key, wanted = tree.keys[index], point[depth]
            ratio = key / wanted if key > wanted else wanted / key
            if ratio <= farthest_ratio:
                heappush(frontier, (above + math.log2(ratio) ** 2, next(order), above, depth, tree, index, step))

    def enter(above: float, depth: int, tree: Tree[Item]) -> None:
        index = bisect_left(tree.keys, point[depth])
        reach(above, depth, tree, index, 1)
        reach(above, depth, tree, index - 1, -1)

    for root in trees:
        enter(0.0, 0, root)
    found: list[Item] = []
    gap = 0.0
    while frontier:
        if found and frontier[0][0] > gap * _SAME_DISTANCE:
            yield gap, found
            found = []
        squares, _, above, depth, tree, index, step = heappop(frontier)
        reach(above, depth, tree, index + step, step)
        if depth + 1 < len(point):
            enter(squares, depth + 1, tree.branches[index])
        elif items := tree.branches[index]:
            gap = gap if found else squares
            found += items
    if found:
        yield gap, found
