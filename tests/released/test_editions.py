"""The released editions never change: not a case id, the checks that judge it, or its inputs.

Add a row when an edition is released, and never edit one. ``tables.py`` shows which case a failure is about.
"""

import pytest

from tests.released import tables

# By declaration and edition: how many ids it has over the three levels, their digest, and that of their inputs.
RELEASED = {
    ("vocab", 1): (6260, "5ba353e5b6cc94f7", "8f5e63b5fa463fc0"),
    ("vocab", 2): (4367, "fefe97d4298927a0", "bf1b0b548b6d1168"),
    ("sequence", 1): (6080, "e3b4c17fdb086538", "7ac5b27ad22a5ebc"),
    ("sequence", 2): (4247, "4fbaf286fceb19f3", "d40399fbea26e929"),
    ("linear", 1): (6380, "f1d8e6b70df6db08", "e814f70aeee85ded"),
    ("linear", 2): (4670, "d00e16cb186d41cf", "3483b068e3477a83"),
    ("mesh", 1): (6719, "7f767a06c1b8c706", "28102560f2b8c66b"),
    ("mesh", 2): (5340, "1e8535cd82a0c8b0", "d35519dd3511359d"),
    ("batch", 1): (5990, "75953ed04fefff29", "0370b1b3faca0a8e"),
    ("batch", 2): (5780, "f719cab57f1241aa", "d520a3c3b0e2f731"),
    ("zigzag", 1): (5990, "75953ed04fefff29", "0373d64e37535aa1"),
    ("zigzag", 2): (5780, "f719cab57f1241aa", "49da947d25a8d4e5"),
    ("distillation", 1): (4880, "979a2d4d07214f88", "c92b4e651c85b906"),
    ("distillation", 2): (4350, "fd9f45ea353f7df6", "db00841731167961"),
    ("linear_distillation", 1): (4280, "2893b029dea05941", "a17e19c690da9d7e"),
    ("linear_distillation", 2): (4378, "ac795b3f707ed376", "1038ff075a693abf"),
    ("top_k", 1): (5100, "09fd2ce6222d4589", "bdbadadabec16666"),
    ("top_k", 2): (4320, "b7de768ddc4105cf", "fcd1da96ffd5f86a"),
}


@pytest.mark.parametrize(
    ("name", "edition"), [pytest.param(*key, marks=() if key[0] == "vocab" else pytest.mark.slow) for key in RELEASED]
)
def test_its_ids_and_their_checks_stay(name, edition):
    lines = list(tables.ids(name, edition))
    assert (len(lines), tables.digest(lines)) == RELEASED[name, edition][:2]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "edition"), RELEASED)
def test_its_inputs_stay(name, edition):
    assert tables.digest(tables.inputs(name, edition)) == RELEASED[name, edition][2]
