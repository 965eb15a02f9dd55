"""Runs handwritten PTX in the simulator, behind a real launcher.

A body finds these registers set: `tid`, `warp`, `cta`, `smem` (32 KB), `x` and `y` (the addresses
of the input and the output), and `xmap` and `ymap` (their TMA descriptors: 64 x 64 bfloat16 boxes
with a 128-byte swizzle). It may use r0 to r63, q0 to q3 (64 bits), p and elected.
"""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._core.variant import ArrayType, Variant
from jax_fa4._runtime.cache import load_kernel
from jax_fa4._simulator import simulate

TEMPLATE = """.version 9.0
.target sm_100a
.extern .shared .align 1024 .b8 dynamic[];
{module}
.entry {name}(.param .u64 x_address, .param .u64 y_address,
    .param .align 64 .b8 x_descriptor[128], .param .align 64 .b8 y_descriptor[128])
.reqnctapercluster {cluster}
{{
.reg .b32 tid, warp, cta, smem, r<64>; .reg .b64 x, y, xmap, ymap, q<4>; .reg .pred p, elected;
mov.u32 tid, %tid.x; shr.u32 warp, tid, 5; mov.u32 cta, %ctaid.x; mov.u32 smem, dynamic;
ld.param.u64 x, [x_address]; ld.param.u64 y, [y_address];
cvta.param.u64 xmap, x_descriptor; cvta.param.u64 ymap, y_descriptor;
elect.sync _|elected, -1;
{body}
}}
"""


@functools.cache
def launcher(dependent=False):
    matrix = ArrayType("bfloat16", 2)
    return load_kernel(
        Variant(
            kernel=Path(__file__).parent / "kernels" / "blank.py",
            arch="sm_100a",
            options=(("dependent", dependent),),
            arrays=(("x", matrix), ("y", matrix)),
            scalars=(("blocks", "int32"), ("threads", "int32")),
        )
    )


def module_text(body, cluster=1, module="", dependent=False):
    name = re.search(r"\.entry (\w+)", launcher(dependent).ptx)[1]
    return TEMPLATE.format(name=name, body=body, cluster=cluster, module=module)


def run(
    body, x=None, *, x_shape=None, y_shape=(64, 64), blocks=1, threads=32, dependent=False, **text
):
    """Returns y, as bfloat16. `x_shape` is what the launcher is told, if that is not the truth."""
    x = np.zeros((64, 64), jnp.bfloat16) if x is None else x
    kernel = launcher(dependent)
    call = {
        "name": "handwritten",
        "object_code": kernel.object_code,
        "symbol": kernel.symbol,
        "ptx": module_text(body, dependent=dependent, **text),
        "words": [*(x_shape or x.shape), *y_shape, blocks, threads],
    }
    (y,) = simulate(**call, inputs=[x], outputs=[jax.ShapeDtypeStruct(y_shape, jnp.bfloat16)])
    return np.asarray(y)


def words(y):
    return y.ravel().view(np.int32)


def finding(body, *arguments, **options):
    """The message of the error that the body must cause."""
    try:
        run(body, *arguments, **options)
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # The latter, on a repeated call.
        return str(error)
    raise AssertionError("the simulator reported nothing")


def wait(barrier, parity=0):
    return (
        f"{{ again: mbarrier.try_wait.parity.shared.b64 p, [{barrier}], {parity}; @!p bra again; }}"
    )


def only(test, body):
    """`body` in the threads for which a test such as "eq warp, 1" holds."""
    comparison, operands = test.split(" ", 1)
    return f"{{ setp.{comparison}.u32 p, {operands}; @!p bra skip;\n{body}\nskip: }}"


def initialise(barriers):
    """Sets up mbarriers, given by address and count, for the whole block."""
    lines = [f"mbarrier.init.shared.b64 [{at}], {count};" for at, count in barriers.items()]
    return only("eq tid, 0", "\n".join(lines)) + "\nbar.sync 0;"


def registers(first, count):
    return "{" + ", ".join(f"r{first + index}" for index in range(count)) + "}"


CLUSTER_SYNC = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
STORE_R0 = "mad.wide.u32 q0, tid, 4, y; st.global.b32 [q0], r0;"
