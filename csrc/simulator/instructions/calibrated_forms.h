// The tcgen05 forms on which the simulator has been calibrated: kernels that others run on hardware
// use each of them, and give right results here. tests/simulator/test_calibration.py holds this
// list to exactly what those kernels use. Any other form is a finding.
#pragma once

#include <set>
#include <string>

namespace simulator {

inline const std::set<std::string> kCalibratedForms = {
    "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32",
    "tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32",
    "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64",
    "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64",
    "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64",
    "tcgen05.dealloc.cta_group::1.sync.aligned.b32",
    "tcgen05.dealloc.cta_group::2.sync.aligned.b32",
    "tcgen05.fence::after_thread_sync",
    "tcgen05.fence::before_thread_sync",
    "tcgen05.ld.sync.aligned.16x256b.b32",
    "tcgen05.ld.sync.aligned.32x32b.b32",
    "tcgen05.mma of a pair: A K-major, 128-byte swizzle",
    "tcgen05.mma of a pair: A MN-major, 128-byte swizzle",
    "tcgen05.mma of a pair: A in tensor memory",
    "tcgen05.mma of a pair: B K-major, 128-byte swizzle",
    "tcgen05.mma of a pair: B MN-major, 128-byte swizzle",
    "tcgen05.mma of a pair: B MN-major, 128-byte swizzle, several atoms wide",
    "tcgen05.mma of a pair: B MN-major, 64-byte swizzle, several atoms wide",
    "tcgen05.mma of a pair: M = 128",
    "tcgen05.mma of a pair: M = 256",
    "tcgen05.mma of a pair: bf16",
    "tcgen05.mma of a pair: f16",
    "tcgen05.mma.cta_group::1.kind::f16",
    "tcgen05.mma.cta_group::1.kind::f16.collector::a::discard",
    "tcgen05.mma.cta_group::2.kind::f16",
    "tcgen05.mma.cta_group::2.kind::f16.collector::a::discard",
    "tcgen05.mma: A K-major, 128-byte swizzle",
    "tcgen05.mma: A K-major, 64-byte swizzle",
    "tcgen05.mma: A MN-major, 128-byte swizzle",
    "tcgen05.mma: A MN-major, 128-byte swizzle, several atoms wide",
    "tcgen05.mma: A in tensor memory",
    "tcgen05.mma: B K-major, 128-byte swizzle",
    "tcgen05.mma: B K-major, 64-byte swizzle",
    "tcgen05.mma: B MN-major, 128-byte swizzle",
    "tcgen05.mma: B MN-major, 128-byte swizzle, several atoms wide",
    "tcgen05.mma: B MN-major, 32-byte swizzle",
    "tcgen05.mma: B MN-major, 64-byte swizzle",
    "tcgen05.mma: B MN-major, 64-byte swizzle, several atoms wide",
    "tcgen05.mma: B MN-major, no swizzle",
    "tcgen05.mma: M = 128",
    "tcgen05.mma: M = 64",
    "tcgen05.mma: bf16",
    "tcgen05.mma: f16",
    "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned",
    "tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned",
    "tcgen05.st.sync.aligned.32x32b.b32",
    "tcgen05.wait::ld.sync.aligned",
    "tcgen05.wait::st.sync.aligned",
};

}  // namespace simulator
