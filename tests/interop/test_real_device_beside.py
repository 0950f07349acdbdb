"""Under `tillite verbs`, a real device keeps working through the system's libraries."""
import re

import pytest


def under_verbs(build, script):
    return [build / "apps/tillite", "verbs", "--profile", "local", "--", "sh", "-ec", script]


def test_both_devices_are_listed(lab, build):
    output = lab.guest(*under_verbs(build, "ibv_devinfo")).succeed()
    assert re.findall(r"hca_id:\s+(\w+)", output) == ["tillite0", "rxe0"]


@pytest.mark.parametrize("program", [
    "ibv_rc_pingpong -e -N",
    pytest.param("ibv_srq_pingpong -q 2 -r 16", marks=pytest.mark.slow),
    pytest.param("ibv_ud_pingpong", marks=pytest.mark.slow),
])
def test_a_pingpong_on_the_real_device(lab, build, program):
    end = f"{program} -d rxe0 -g 1 -c -n 20 -s 512"
    script = f"{end} & until ss -Hltn sport = 18515 | grep -q .; do sleep 0.1; done; {end} 127.0.0.1; wait $!"
    assert lab.guest(*under_verbs(build, script)).succeed().count("20 iters in") == 2
