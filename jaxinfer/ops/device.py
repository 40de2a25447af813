"""JAX's default device, and which route suits it."""

import contextlib
import functools
import importlib.util
import logging

import jax

from jaxinfer.errors import ModelError
from jaxinfer.ops.cpu.build import BuildError, supported_instruction_sets
from jaxinfer.ops.native import NativeRoute, load_library
from jaxinfer.ops.route import Route

logger = logging.getLogger(__name__)


@functools.cache
def choose_route(name: str = "auto") -> Route:
    """The route of that name, ready to run. Only "auto" may settle for a slower one, and it says so."""
    backend = jax.default_backend()
    if name == "auto":
        return _fastest_route(backend)
    if name == "xla":
        return Route()
    if name in ("pallas", "pallas-int8", "pallas-interpret"):
        if name != "pallas-interpret" and not _has_triton_gpu():
            raise ModelError(f"route {name!r} needs an NVIDIA GPU from Ampere on, and JAX runs on {device_name()}")
        if not _jax_has_triton():
            raise ModelError(
                f"route {name!r} needs Pallas's Triton backend, which JAX {jax.__version__} lacks; "
                "install 'jax<0.12.2', or choose the route xla"
            )
        from jaxinfer.ops.pallas import PallasRoute  # Pallas is slow to import

        return PallasRoute(interpret=name == "pallas-interpret", int8_activations=name == "pallas-int8")
    if name.partition("-")[0] == "native":
        if backend != "cpu":
            raise ModelError(f"route {name!r} needs the CPU, and JAX runs on {device_name()}; set JAX_PLATFORMS=cpu")
        routes = [NativeRoute(isa) for isa in supported_instruction_sets()]
        route = next((route for route in routes if name in ("native", route.name)), None)
        if route is None:
            raise ModelError(f"this CPU has no route {name!r}; it has {', '.join(route.name for route in routes)}")
        load_library(route.isa)
        return route
    raise ModelError(f"unknown route {name!r}; choose auto, native, pallas, pallas-int8, pallas-interpret or xla")


def available_routes() -> list[str]:
    """The names that `choose_route` takes here, fastest first."""
    names = ["pallas", "pallas-int8"] if _has_triton_gpu() else []
    if jax.default_backend() == "cpu":
        with contextlib.suppress(BuildError):
            names += [NativeRoute(isa).name for isa in supported_instruction_sets()]
    names += ["xla", "pallas-interpret"]
    return [name for name in names if not name.startswith("pallas") or _jax_has_triton()]


def _fastest_route(backend: str) -> Route:
    if _has_triton_gpu():
        return choose_route("pallas")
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


def _has_triton_gpu() -> bool:
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return jax.default_backend() == "gpu" and major.isdigit() and int(major) >= 8


def device_name() -> str:
    return jax.local_devices()[0].device_kind
