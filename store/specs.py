"""The kernels that the store knows."""

import dataclasses
import functools
import json

from sqlalchemy import select
from sqlalchemy.orm import Session

from tiletune.core import limits, snapshot
from tiletune.core.errors import unknown_kernel
from tiletune.core.spec import KernelSpec
from tiletune.core.values import canonical
from tiletune.store.models import KernelRow
from tiletune.store.rows import raise_revision


def known(session: Session) -> dict[str, KernelSpec]:
    """The built-in kernels are known before any worker has registered them."""
    stored = map(_parse, session.scalars(select(KernelRow.spec)))
    return {spec.name: spec for spec in [*_shipped(), *stored]}


def registered(session: Session, kernel: str) -> KernelSpec:
    if (row := session.get(KernelRow, kernel)) is None:
        raise unknown_kernel(kernel, session.scalars(select(KernelRow.name)))
    return _parse(row.spec)


def register(session: Session, spec: KernelSpec, keep_wider: bool = False) -> None:
    """With `keep_wider`, a worker that is not upgraded yet does not take a newer axis away from the others."""
    limits.check_spec(spec)
    if (row := session.get(KernelRow, spec.name)) is not None:
        stored = _parse(row.spec)
        extra = [axis for axis in stored.axes if axis not in spec.axes]
        is_wider = extra and set(spec.axes) <= set(stored.axes) and all(axis.default is not None for axis in extra)
        if stored == spec or (keep_wider and is_wider):
            return
    session.merge(KernelRow(name=spec.name, spec=canonical(dataclasses.asdict(spec))))
    raise_revision(session)


@functools.lru_cache(limits.MOST_KERNELS)
def _parse(text: str) -> KernelSpec:
    return snapshot.spec_from_json(json.loads(text))


@functools.cache
def _shipped() -> tuple[KernelSpec, ...]:
    return tuple(snapshot.shipped().kernels)
