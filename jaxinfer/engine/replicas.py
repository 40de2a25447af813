"""On a mesh with a `data` axis, each replica of the model has an engine of its own."""

from dataclasses import replace
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxinfer.models.model import Model

T = TypeVar("T")


def on_replica(tree: T, mesh: Mesh) -> T:
    """The part of a model or a drafter that lies on those devices. Nothing is copied."""

    def on_mesh(node: Any) -> Any:
        if isinstance(node, Model):
            return replace(node, params=on_replica(node.params, mesh), placement=replace(node.placement, mesh=mesh))
        if not isinstance(node, Array):
            return node
        assert isinstance(node.sharding, NamedSharding)
        shards = [shard.data for shard in node.addressable_shards if shard.device in mesh.local_devices]
        return jax.make_array_from_single_device_arrays(node.shape, NamedSharding(mesh, node.sharding.spec), shards)

    return jax.tree.map(on_mesh, tree, is_leaf=lambda node: isinstance(node, Model))
