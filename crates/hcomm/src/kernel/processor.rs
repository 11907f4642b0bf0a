//! Processors that move memory best in a way of their own. Each is known by its features.
//!
//! | Processor | Found | So |
//! |---|---|---|
//! | any | An output larger than a rank's share of the last cache gains nothing from it. | Such outputs get streaming stores. |
//! | any | 16-bit and streaming folds wait for their inputs. | They fetch them ahead. |
//! | EPYC | Whether cached or streaming stores fill a slot faster depends on whether the two cores share a cache, which a virtual machine hides. Slots are as fast as `process_vm_readv` or faster in both cases, and need no permission. | A link uses whichever has lately been faster. |
//! | Zen 5 | `rep movsb` beats both kinds of store. | Slots and other cached copies use it. |
//! | Xeons from Skylake to Cooper Lake | They stream slowly, and their last cache is slow too. | Whatever outgrows L2 is prefetched instead. |
//! | those with AVX-512 | Its units are slow to start. | Short folds, and those that wait for memory, use AVX2. |

/// One core of a Xeon from Skylake to Cooper Lake streams at most about 6 GB/s. Those are the
/// processors that have AVX-512 without VBMI.
#[inline]
pub(super) fn streams_slowly() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bw") && !is_x86_feature_detected!("avx512vbmi");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// From Zen 5 on, `rep movsb` beats a loop of vectors at every alignment, and most of all where
/// another core has the target's lines. Only AMD has SSE4a, and VP2INTERSECT came with Zen 5.
#[inline]
pub(super) fn moves_strings_fast() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx512vp2intersect");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether a copy that another core is about to read can ever gain by streaming.
#[inline]
pub(crate) fn may_share_by_streaming() -> bool {
    !streams_slowly() && !moves_strings_fast()
}
