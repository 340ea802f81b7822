"""Paged lists."""

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, TypeVar

from fastapi import Query
from pydantic import BaseModel

Item = TypeVar("Item")

LARGEST_ID = 2**63 - 1
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[int | None, Query(ge=0, le=LARGEST_ID, description="The `next` of the page before")]


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: int | None


def page(items: Sequence[Item], limit: int, cursor_after: Callable[[Item], int]) -> Page[Item]:
    """`items` holds one more than `limit` if there is another page."""
    return Page(items=list(items[:limit]), next=cursor_after(items[limit - 1]) if len(items) > limit else None)


def slice_page(items: Sequence[Item], cursor: int | None, limit: int) -> Page[Item]:
    start = cursor or 0
    return page(items[start:], limit, lambda _: start + limit)
