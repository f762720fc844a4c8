"""Today's code builds the same identities as release 0.1.0, whatever its classes are named."""

import shutil
from pathlib import Path

import pytest
import stored_identities

import lemjax as lj
from lemjax.storage.checkpoint import Checkpoint
from lemjax.storage.fingerprint import describe_value

ARCHIVE = Path(__file__).parents[1] / "data" / "identities-0.1.0.zip"
ADDED_KEYS = {"equalities", "equality_tolerance"}  # since that release
# Entries whose digests may differ. A run that finds them changed evaluates stored points again.
VERIFIED_BY_EVALUATION = {
    "mixed": {"objective"},
    "water": {"objective"},
    "water-epanet": {"objective", "args"},
    # The coil's `args` hold fluid properties, whose last bits depend on CoolProp's build.
    "coil": {"objective", "args"},
}


class IdentityCompared(Exception):
    """Ends a run before it compiles its loop."""


@pytest.mark.parametrize("name", stored_identities.RUNS)
def test_stored_identity_matches_the_current_one(name, tmp_path, monkeypatch):
    find_changes = Checkpoint.find_changes

    def compare_identities(checkpoint, identity):
        # `find_changes` ignores an entry that either side lacks.
        assert checkpoint.metadata["identity"].keys() == identity.keys() - ADDED_KEYS
        raise IdentityCompared(*find_changes(checkpoint, identity))

    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.setattr(Checkpoint, "find_changes", compare_identities)
    with pytest.raises(IdentityCompared) as changes:
        stored_identities.RUNS[name](tmp_path / f"{name}.db")
    assert set(changes.value.args) <= VERIFIED_BY_EVALUATION[name]


def test_description_uses_the_stored_name_of_a_class():
    assert describe_value(lj.around(0.0, 1.0))["class"] == "Around"
