"""JAX's default device, and which route suits it."""

import contextlib
import functools
import importlib.util
import logging
from typing import TYPE_CHECKING

import jax

from jaxinfer.errors import ModelError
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
    backend = jax.default_backend()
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
        raise ModelError(f"route {name!r} needs an NVIDIA GPU from Ampere on, and JAX runs on {device_name()}")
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


def _fastest_route(backend: str) -> Route:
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
