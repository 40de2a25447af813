"""Chooses the route for JAX's default device."""

import contextlib
import functools
import importlib.metadata
import logging
import subprocess

import jax

from jaxinfer.backends.cpu.build import supported_instruction_sets, warn_if_slower
from jaxinfer.backends.cpu.compiler import BuildError
from jaxinfer.backends.cpu.route import NativeRoute, load_kernels
from jaxinfer.backends.route import Route
from jaxinfer.errors import ModelError, first_line
from pallas_kernels import has_mosaic, has_triton

logger = logging.getLogger(__name__)


_AMPERE = 80
_INTERPRETED_CARD = 120  # with clusters and FP8, and with `mma`, whose stand-in in the interpreter keeps a row's bits


@functools.cache
def choose_route(name: str = "auto") -> Route:
    """Returns the named route, ready to run. Only "auto" may fall back to a slower route, and then logs a warning."""
    backend = default_backend()
    if name == "auto":
        return _fastest_route(backend)
    if name == "xla":
        return _xla_route(backend)
    if name in ("pallas", "pallas-interpret"):
        return _pallas_route(interpret=name != "pallas")
    if name.partition("-")[0] == "native":
        if backend != "cpu":
            raise ModelError(f"route {name!r} needs the CPU, and JAX runs on {device_name()}; set JAX_PLATFORMS=cpu")
        routes = [NativeRoute(isa) for isa in supported_instruction_sets()]
        route = next((route for route in routes if name in ("native", route.name)), None)
        if route is None:
            raise ModelError(f"this CPU has no route {name!r}; it has {', '.join(route.name for route in routes)}")
        load_kernels(route.isa)
        if name == "native":
            warn_if_slower(route.isa)
        return route
    raise ModelError(f"unknown route {name!r}; choose auto, native, pallas, pallas-interpret or xla")


def _pallas_route(interpret: bool) -> Route:
    if not interpret and _gpu_capability() < _AMPERE:
        found = f"JAX runs on {device_name()}" + (f"; {hint}" if (hint := _unused_gpu_hint()) else "")
        raise ModelError(f"route 'pallas' needs an NVIDIA GPU from Ampere on, and {found}")
    if not _has_pallas():
        raise ModelError(f"the pallas routes need Mosaic GPU or Pallas Triton, and JAX {jax.__version__} has neither")
    from jaxinfer.backends.gpu.kernels import NAMES, Card
    from jaxinfer.backends.gpu.route import PallasRoute

    return PallasRoute(Card(_INTERPRETED_CARD, True), NAMES) if interpret else PallasRoute(Card(_gpu_capability()))


def _xla_route(backend: str) -> Route:
    if backend != "gpu":
        return Route()
    from jaxinfer.backends.gpu.xla import GpuRoute

    return GpuRoute()


def available_routes() -> list[str]:
    """Lists the names that `choose_route` accepts on this machine. The first is the route that "auto" picks."""
    names = ["pallas"] if _gpu_capability() >= _AMPERE and _has_pallas() else []
    if jax.default_backend() == "cpu":
        with contextlib.suppress(BuildError):
            names += [NativeRoute(isa).name for isa in supported_instruction_sets()]
    names.append("xla")
    if _has_pallas():
        names.append("pallas-interpret")
    return names


def default_backend() -> str:
    """Returns `jax.default_backend()`, which starts JAX if needed. A failure to start becomes a `ModelError`."""
    try:
        return jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it skips every platform in JAX_PLATFORMS
        advice = _cuda_advice() if "cuda" in f"{error} {_platforms()}" else "see JAX_PLATFORMS"
        platforms = _platforms() or "its device"
        raise ModelError(f"JAX cannot start on {platforms} ({first_line(error)}); {advice}") from error


def _platforms() -> str:
    return jax.config.jax_platforms or ""  # type: ignore[attr-defined]


def _unused_gpu_hint() -> str | None:
    """Returns advice if JAX runs on the CPU although the machine has an NVIDIA GPU, unless JAX_PLATFORMS is "cpu"."""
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
    if hint := _unused_gpu_hint():
        logger.warning("JAX runs on the CPU; %s", hint)
    try:
        if backend == "cpu":
            return choose_route("native")
        if _gpu_capability() >= _AMPERE:
            return choose_route("pallas")
        reason = f"there are no kernels for {device_name()}"
    except (BuildError, ModelError) as error:
        reason = str(error)
    logger.warning("Using the much slower xla route, where a near tie can depend on the batch: %s", reason)
    return _xla_route(backend)


def _has_pallas() -> bool:
    return has_mosaic() or has_triton()


def _gpu_capability() -> int:
    """NVIDIA's compute capability, such as 89 for 8.9; or 0."""
    digits = str(getattr(jax.local_devices()[0], "compute_capability", "")).replace(".", "")
    return int(digits) if jax.default_backend() == "gpu" and digits.isdigit() else 0


def device_name() -> str:
    return jax.local_devices()[0].device_kind
