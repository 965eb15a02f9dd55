"""Every device has all the queries, and attends to the keys or pages that it holds."""

from __future__ import annotations

from jax_fa4._core.operands import Operands, key_shape
from jax_fa4._core.problem import Pass
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import LocalPass, widened
from jax_fa4._sharding.merge import Merged


def run(group: Group, local: LocalPass) -> Operands:
    local = local.with_sinks_if(group.index == 0)
    count = key_shape(local.problem, local.operands)[-4 if "page_table" in local.operands else -3]
    part = local.run_on_keys(group.shard(count))
    if local.direction is Pass.FORWARD:
        return Merged.across(group, part).results(part["out"].dtype)
    return part | group.sum(widened({"dq": part["dq"]}))
