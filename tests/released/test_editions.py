"""The released editions never change: not a case id, the checks that judge it, or its inputs.

Add a row when an edition is released, and never edit one. ``tables.py`` shows which case a failure is about.
"""

import os

import pytest
import torch

from tests.marks import slow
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
    ("vocab", 3): (2228, "d62383752d290bf3", "b6c17c6ecb34c73d"),
    ("sequence", 3): (2166, "a71693b0f08de3a3", "71bc06cd0f2fe2ca"),
    ("linear", 3): (2351, "4422cdcf6e68aca4", "6fc39e8ff2235ec5"),
    ("mesh", 3): (520, "3adddc727ab6d4b3", "4b1b219aa4e8daa2"),
    ("batch", 3): (5969, "d86c2632856cb105", "28498c60386dab45"),
    ("zigzag", 3): (5969, "d86c2632856cb105", "79ebc2d566006d4a"),
    ("distillation", 3): (1049, "724850db182389b2", "390cc0774fbc500e"),
    ("linear_distillation", 3): (915, "ea1b5c5b4d28b8f1", "1488c1abc1f5fe7c"),
    ("top_k", 3): (884, "2b54af91659bb43c", "28dda0c3c54ac3b8"),
    ("candidates", 3): (2228, "d62383752d290bf3", "02f119c3ee7c7697"),
    ("linear_candidates", 3): (2289, "1b9491587714d197", "aa149887f934358d"),
    ("ahead", 3): (5969, "d86c2632856cb105", "bd56cd5902029598"),
    ("sequence_means", 3): (5969, "d86c2632856cb105", "3086832cb8f12276"),
    ("batch_linear", 3): (6092, "8dc467bbae07d407", "342575dcaf0c7965"),
    ("capped_distillation", 3): (1049, "724850db182389b2", "0a03ad41207ded2f"),
    ("batch_distillation", 3): (2164, "d547e108495741a7", "2efc967a26d2e1c3"),
    ("top_k_tail", 3): (884, "2b54af91659bb43c", "28dda0c3c54ac3b8"),
    ("trainer", 3): (2445, "31ec99151fd8b97f", "6c1b58de97a55ae3"),
    ("trainer_against_itself", 3): (2410, "742b709a16d9135a", "e31ab3c75ae23d9a"),
    ("trainer_with_a_model", 3): (2123, "e346c5c808ada5de", "4d18996bb33ba584"),
}


@pytest.mark.parametrize(("name", "edition"), [key if key == ("vocab", 3) else slow(*key) for key in RELEASED])
def test_its_ids_and_their_checks_stay(name, edition):
    lines = list(tables.ids(name, edition))
    assert (len(lines), tables.digest(lines)) == RELEASED[name, edition][:2]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "edition"), RELEASED)
def test_its_inputs_stay(name, edition, python):
    if name.startswith("top_k") and torch.backends.cpu.get_cpu_capability() == "AVX512":
        # A teacher is a log-softmax, whose last bits depend on torch's instruction set. These were pinned with AVX2.
        code = f"from tests.released.tables import *; print(digest(inputs({name!r}, {edition})))"
        found = python("-c", code, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}).stdout.strip()
    else:
        found = tables.digest(tables.inputs(name, edition))
    assert found == RELEASED[name, edition][2]
