"""Whatever a release offered is still there. Additions are allowed, unless they are required."""

from tests.release import interface
from tests.release.saved import saved


def lost(name, facts):
    return sorted(set(saved(f"{name}.txt").decode().splitlines()) - set(facts))


def test_the_released_python_names_keep_their_fields_and_arguments():
    assert lost("python", interface.python_names()) == []


def test_the_released_commands_keep_their_flags():
    assert lost("commands", interface.commands()) == []


def test_the_released_routes_keep_their_parameters_and_fields(store):
    assert lost("routes", interface.routes(store)) == []
