"""Real Ray nodes, in namespaces that reach nothing else. The scenarios are in `on_ray.py`."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from jaxinfer.host import cache_folder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not importlib.util.find_spec("ray"), reason="needs Linux, and Ray"),
]

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("scenario", ["local_job", "job_that_loses_a_node", "serving"])
def test_on_ray(scenario, tiny):
    with tempfile.TemporaryDirectory(prefix="r") as home:  # the paths of Ray's sockets must be short
        environment = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
        environment |= {"PATH": f"{Path(sys.executable).parent}:{os.defpath}:/usr/sbin:/sbin"}
        environment |= {"XDG_CACHE_HOME": str(cache_folder().parent), "XLA_FLAGS": os.environ["XLA_FLAGS"]}
        environment |= {"PYTHONPYCACHEPREFIX": sys.pycache_prefix or ""}
        # With a namespace for processes too, every process of Ray's ends with the scenario.
        isolated = "unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
        script = 'ip link set lo up && "$@"'
        command = [
            *isolated,
            "sh",
            "-c",
            script,
            "-",
            sys.executable,
            "-m",
            "tests.cluster.on_ray",
            scenario,
            str(tiny),
        ]
        subprocess.run(command, env=environment, cwd=home, check=True, timeout=400)
