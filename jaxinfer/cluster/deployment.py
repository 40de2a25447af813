"""The server as a Ray Serve application. Importing this does not need Ray."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jaxinfer.errors import JaxinferError, check_count, needing_extra
from jaxinfer.host import usable_cpus
from jaxinfer.server.options import ServerOptions

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

_UNLIMITED = 100_000  # requests at once, for Ray; a replica has a queue of its own, and answers 429 past that


def build_deployment(
    load_models: "Callable[[], Mapping[str, LLM]]",
    options: ServerOptions | None = None,
    *,
    replicas: int = 1,
    cpus_per_replica: int | None = None,
    gpus_per_replica: int = 0,
) -> Any:
    """Builds an application for `ray.serve.run`, whose replicas each serve what `build_app` would.

    Args:
        load_models: a function that returns the models by name. It is called in each replica.
        options: as in `build_app`.
        replicas: how many copies of the models run.
        cpus_per_replica: the cores that a replica uses. It gets the same share of its node's memory. By default, this
            machine's cores are divided among the replicas; with GPUs, a node's cores are divided as its GPUs are.
        gpus_per_replica: the GPUs that a replica has to itself.
    """
    with needing_extra("ray", "build_deployment"):
        from ray import serve
        from ray.serve.config import RequestRouterConfig

        from jaxinfer.cluster.replicas import Ingress, Replica

    check_count("replicas", replicas, 1, error=JaxinferError)
    check_count("gpus_per_replica", gpus_per_replica, 0, error=JaxinferError)
    if cpus_per_replica is not None:
        check_count("cpus_per_replica", cpus_per_replica, 1, error=JaxinferError)
    cpus = cpus_per_replica or (0 if gpus_per_replica else max(usable_cpus() // replicas, 1))
    options = options or ServerOptions()
    if options.lora_dir is not None:
        raise JaxinferError("lora_dir would load an adapter in only one replica; give the LLM its `loras` instead")

    replica = serve.deployment(
        num_replicas=replicas,
        max_ongoing_requests=_UNLIMITED,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus_per_replica},
        request_router_config=RequestRouterConfig(request_router_class="jaxinfer.cluster.router.ConversationRouter"),
    )(Replica)
    ingress = serve.deployment(max_ongoing_requests=_UNLIMITED, ray_actor_options={"num_cpus": 0})(Ingress)
    return ingress.bind(replica.bind(load_models, options), options)
