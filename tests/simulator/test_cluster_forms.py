"""The cluster instructions that Hopper also has, against NumPy: in the simulator, and on a GPU."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends.choice import local_architecture
from jax_fa4._runtime import Target, run_kernel
from tests.places import skip_without_hoppers_instructions
from tests.simulator.handwritten import CLUSTER_SYNC

KERNEL = Path(__file__).parent / "kernels" / "cluster.py"
CTAS, SIZE = 8, 4
# Both halves of each word are finite in bfloat16.
X = np.random.default_rng(0).integers(0, 2**31, (CTAS, 32), np.int32) & 0x3FFF3FFF
CTA = np.arange(CTAS)[:, None]
RANK, FIRST = CTA % SIZE, CTA - CTA % SIZE
OF_NEXT, OF_PREVIOUS, OF_FIRST = (
    X[(FIRST + rank % SIZE).ravel()] for rank in (RANK + 1, RANK - 1, 0 * RANK)
)

WAIT = """{ again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [bar], 0;
@!p bra again; }"""
MY_SPARE = "mad.lo.u32 a, lane, 4, spare;"
READ_SPARE = f"{MY_SPARE} ld.shared.b32 d, [a];"
NEXT_SPARE = f"{MY_SPARE} mapa.shared::cluster.u32 a, a, next;"
NEXT_BAR = "mapa.shared::cluster.u32 b, bar, next;"
ONE_IN_CLUSTER = "or.b32 c, lane, rank; setp.eq.u32 p, c, 0;"
COMPLETES = "mbarrier::complete_tx::bytes"


def receive(size):
    return f"@first mbarrier.arrive.expect_tx.shared::cta.b64 _, [bar], {size}; {WAIT} {READ_SPARE}"


FORMS = {
    "special-registers": (
        "mov.u32 a, %clusterid.x; mov.u32 b, %cluster_ctaid.x; mad.lo.u32 d, a, 100, b;",
        CTA // SIZE * 100 + RANK,
    ),
    "rank-in-address": (
        "mapa.shared::cluster.u32 a, word, next; sub.s32 d, a, word;",
        ((RANK + 1) % SIZE - RANK) << 24,
    ),
    "remote-load": (
        "mapa.shared::cluster.u32 a, word, next; ld.shared::cluster.b32 d, [a];",
        OF_NEXT,
    ),
    "remote-store": (
        f"{NEXT_SPARE} st.shared::cluster.b32 [a], own; {CLUSTER_SYNC} {READ_SPARE}",
        OF_PREVIOUS,
    ),
    "remote-atomic": (
        f"""mapa.shared::cluster.u32 a, word, next;
        red.relaxed.cluster.shared::cluster.xor.b32 [a], own;
        {CLUSTER_SYNC} ld.shared.b32 d, [word];""",
        X ^ OF_PREVIOUS,
    ),
    "remote-arrive": (
        f"""{NEXT_SPARE} {NEXT_BAR} st.shared::cluster.b32 [a], own; bar.warp.sync -1;
        @first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [b]; {WAIT} {READ_SPARE}""",
        OF_PREVIOUS,
    ),
    "st.async": (
        f"""{NEXT_SPARE} {NEXT_BAR} st.async.weak.shared::cluster.{COMPLETES}.b32 [a], own, [b];
        {receive(128)}""",
        OF_PREVIOUS,
    ),
    "remote-copy-and-expect": (
        f"""{NEXT_SPARE} {NEXT_BAR}
        @first mbarrier.arrive.expect_tx.release.cluster.shared::cluster.b64 _, [b], 128;
        @first cp.async.bulk.shared::cluster.shared::cta.{COMPLETES} [a], [row], 128, [b];
        {WAIT} {READ_SPARE}""",
        OF_PREVIOUS,
    ),
    "multicast-bytes": (
        f"""{ONE_IN_CLUSTER} mad.wide.u32 far, cta, 128, x;
        @p cp.async.bulk.shared::cluster.global.{COMPLETES}.multicast::cluster
        [spare], [far], 128, [bar], all; {receive(128)}""",
        OF_FIRST,
    ),
    # One row of a box of eight, in the coordinates of `hardware/tma.py`.
    "multicast-tensor": (
        f"""{ONE_IN_CLUSTER} add.u32 a, cta, 1; mov.u32 b, {2**30 - 1}; mov.u32 c, {2**30};
        mov.u32 d, 0; @p cp.async.bulk.tensor.5d.shared::cluster.global.tile.{COMPLETES}\
.multicast::cluster [spare], [map, {{d, b, a, d, c}}], [bar], all; {receive(1024)}""",
        OF_FIRST,
    ),
}


@functools.cache
def results(place):
    if on_gpu := place == "gpu":
        skip_without_hoppers_instructions()
    found = run_kernel(
        KERNEL,
        Target(local_architecture() if on_gpu else "sm_90a", interpret=not on_gpu),
        options={"snippets": tuple(text for text, _ in FORMS.values()), "size": SIZE},
        inputs={"x": X.view(jnp.bfloat16).reshape(CTAS, 1, 64)},
        outputs={"results": jax.ShapeDtypeStruct((len(FORMS), CTAS, 32), np.int32)},
    )
    return dict(zip(FORMS, np.asarray(found["results"]), strict=True))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_cta_gets_the_right_words(place, form):
    np.testing.assert_array_equal(results(place)[form], np.broadcast_to(FORMS[form][1], X.shape))
