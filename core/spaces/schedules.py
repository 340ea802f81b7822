"""The kinds of tile schedule, among which a space may choose."""

KINDS = ("single", "persistent", "lpt", "varlen", "persistent_lpt", "varlen_lpt")
