"""JAX's default device, and which route suits it."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import logging
import subprocess
from typing import TYPE_CHECKING

import jax

from jaxinfer.errors import ModelError, first_line
from jaxinfer.ops.cpu.build import BuildError, supported_instruction_sets
from jaxinfer.ops.native import NativeRoute, load_kernels
from jaxinfer.ops.route import Route

if TYPE_CHECKING:
    from jaxinfer.ops.plans import Tuning

logger = logging.getLogger(__name__)

_PALLAS_ROUTES = "pallas", "pallas-tuned", "pallas-int8", "pallas-hopper", "pallas-interpret"
_AMPERE, _HOPPER = 8, 9


@functools.cache
def choose_route(name: str = "auto") -> Route:
    """The route of that name, ready to run. Only "auto" may settle for a slower one, and it says so."""
    backend = default_backend()
    if name == "auto":
        return _fastest_route(backend)
    if name == "xla":
        return Route()
    if name in _PALLAS_ROUTES:
        return _pallas_route(name)
    if name.partition("-")[0] == "native":
        if backend != "cpu":
            raise ModelError(f"route {name!r} needs the CPU, and JAX runs on {device_name()}; set JAX_PLATFORMS=cpu")
        routes = [NativeRoute(isa) for isa in supported_instruction_sets()]
        route = next((route for route in routes if name in ("native", route.name)), None)
        if route is None:
            raise ModelError(f"this CPU has no route {name!r}; it has {', '.join(route.name for route in routes)}")
        load_kernels(route.isa)
        return route
    raise ModelError(f"unknown route {name!r}; choose auto, native, {', '.join(_PALLAS_ROUTES)} or xla")


def _pallas_route(name: str) -> Route:
    if name != "pallas-interpret" and _gpu_generation() < _AMPERE:
        found = f"JAX runs on {device_name()}" + (f"; {hint}" if (hint := _unused_gpu()) else "")
        raise ModelError(f"route {name!r} needs an NVIDIA GPU from Ampere on, and {found}")
    if name == "pallas-hopper" and _gpu_generation() != _HOPPER:
        raise ModelError(f"route {name!r} needs a Hopper GPU, such as an H100, and JAX runs on {device_name()}")
    if not _jax_has_triton():
        raise ModelError(
            f"route {name!r} needs Pallas's Triton backend, which JAX {jax.__version__} lacks; "
            "install 'jax<0.12.2', or choose the route xla"
        )
    from jaxinfer.ops.pallas import PallasRoute  # Pallas is slow to import

    tuning = _saved_tuning() if name == "pallas-tuned" else None
    if name == "pallas-tuned" and tuning is None:
        raise ModelError(f"route {name!r} needs `jaxinfer bench --tune` to have run on this card, with this JAX")
    return PallasRoute(name == "pallas-interpret", name == "pallas-int8", name == "pallas-hopper", tuning)


def available_routes() -> list[str]:
    """The names that `choose_route` takes here. The first is that of "auto"."""
    names = []
    if _gpu_generation() >= _AMPERE:
        names += ["pallas-tuned"] * bool(_saved_tuning()) + ["pallas", "pallas-int8"]
        names += ["pallas-hopper"] * (_gpu_generation() == _HOPPER)
    if jax.default_backend() == "cpu":
        with contextlib.suppress(BuildError):
            names += [NativeRoute(isa).name for isa in supported_instruction_sets()]
    names += ["xla", "pallas-interpret"]
    return [name for name in names if not name.startswith("pallas") or _jax_has_triton()]


def default_backend() -> str:
    """Starts JAX, if nothing has."""
    try:
        return jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # the latter if JAX_PLATFORMS names only what it skips
        way_out = _cuda_advice() if "cuda" in f"{error} {_platforms()}" else "see JAX_PLATFORMS"
        raise ModelError(
            f"JAX cannot start on {_platforms() or 'its device'} ({first_line(error)}); {way_out}"
        ) from error


def _platforms() -> str:
    return jax.config.jax_platforms or ""  # type: ignore[attr-defined]


def _unused_gpu() -> str | None:
    """What to do, if JAX took the CPU on a machine with an NVIDIA card, and was not told to."""
    if jax.default_backend() != "cpu" or _platforms() == "cpu":
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return f"to use the {names[0]}, {_cuda_advice()}" if names else None


def _cuda_advice() -> str:
    for extra in ("cuda13", "cuda12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version(f"jax-{extra}-plugin")
            return f"check that the driver suits the {extra} extra, which is installed, and CUDA_VISIBLE_DEVICES"
    return "install jaxinfer with its cuda12 or cuda13 extra"


def _fastest_route(backend: str) -> Route:
    if hint := _unused_gpu():
        logger.warning("JAX runs on the CPU; %s", hint)
    if _gpu_generation() >= _AMPERE:
        return choose_route("pallas-tuned" if _saved_tuning() else "pallas")
    try:
        if backend == "cpu":
            return choose_route("native")
        reason = f"there are no kernels for {device_name()}"
    except BuildError as error:
        reason = str(error)
    logger.warning("Using the much slower xla route: %s", reason)
    return Route()


def _jax_has_triton() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def _saved_tuning() -> "Tuning | None":
    if not _jax_has_triton() or jax.process_count() > 1:  # hosts must all run the same kernels
        return None
    from jaxinfer.ops.plans import saved_tuning

    return saved_tuning()


def _gpu_generation() -> int:
    """NVIDIA's major compute capability, or 0."""
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if jax.default_backend() == "gpu" and major.isdigit() else 0


def device_name() -> str:
    return jax.local_devices()[0].device_kind
