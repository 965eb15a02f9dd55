"""Every device has all the queries, and attends to the keys or pages that it holds."""

from __future__ import annotations

from jax_fa4._core.operands import Operands
from jax_fa4._core.problem import Pass
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import LocalPass, widened
from jax_fa4._sharding.merge import Merged


def run(group: Group, local: LocalPass) -> Operands:
    local = local.with_sinks_if(group.index == 0)
    count = local.operands["k"].shape[-4] if "page_table" in local.operands else local.keys
    part = local.run_on_keys(group.shard(count))
    if local.direction is Pass.FORWARD:
        return Merged.across(group, part).results(part["out"].dtype)
    return part | group.sum(widened({"dq": part["dq"]}))
