import pytest

from tiletune.core.errors import BadInput, NotFound
from tiletune.core.names import full_name, short_name

KNOWN = ["swiglu", "mine.swiglu", "fla.gla.fwd", "fla.kda.fwd", "fla.kda.chunk_bwd"]
LIBRARY = [f"a_library.ops.family_{number}.chunked_recurrence_kernel" for number in range(200)]


@pytest.mark.parametrize(
    ("short", "full"),
    [("swiglu", "swiglu"), ("mine.swiglu",) * 2, ("gla.fwd", "fla.gla.fwd"), ("chunk_bwd", "fla.kda.chunk_bwd")],
)
def test_the_shortest_unique_ending_names_a_kernel(short, full):
    assert (full_name(short, KNOWN), full_name(full, KNOWN), short_name(full, KNOWN)) == (full, full, short)


@pytest.mark.parametrize("name", ["bwd", "la.kda.fwd", "fla.kda", ".chunk_bwd", ""])
def test_an_ending_starts_after_a_dot(name):
    with pytest.raises(NotFound):
        full_name(name, KNOWN)


def test_an_ambiguous_ending_names_its_candidates_up_to_a_cap():
    with pytest.raises(BadInput, match=r": fla.gla.fwd, fla.kda.fwd; give more") as refusal:
        full_name("fwd", KNOWN)
    assert refusal.type is BadInput
    with pytest.raises(BadInput, match=r"family_0\..* and 190 more; give more"):
        full_name("chunked_recurrence_kernel", LIBRARY)


@pytest.mark.parametrize(
    ("name", "first"), [("chunk_bdw", "fla.kda.chunk_bwd"), ("family_77.chunked", LIBRARY[77]), ("?" * 5000, "swiglu")]
)
def test_an_unknown_name_gets_close_matches_first_and_a_short_message(name, first):
    with pytest.raises(NotFound, match=rf"known kernels: {first}, .* and \d+ more$") as refusal:
        full_name(name, [*LIBRARY, *KNOWN, *(letter * 198 + ".x" for letter in "ABCDEFGHIJ")])
    assert len(str(refusal.value)) < 900
