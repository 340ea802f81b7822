"""Results, winners and jobs in SQL."""

from tiletune.store.store import Store

__all__ = ["Store"]
