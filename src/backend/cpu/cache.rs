//! Moving lines into and out of the caches.

/// Bytes of a cache line.
pub const LINE: usize = match cfg!(all(target_vendor = "apple", target_arch = "aarch64")) {
    true => 128,
    false => 64,
};

/// Whether [`flush`] does anything. Arm's flush instruction reaches only the caches that the cores
/// keep coherent, and a chip may have another cache in front of its memory.
pub const CAN_FLUSH: bool = cfg!(target_arch = "x86_64");

/// Prefetches the line at `address`, into L2 if `far` is set and otherwise into L1. The address
/// need not be mapped.
#[inline(always)]
pub fn prefetch(address: *const u8, far: bool) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing that a program can see.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match far {
            true => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
            false => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        use std::arch::asm;
        match far {
            true => {
                asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
            }
            false => {
                asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
            }
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = (address, far);
}

/// Writes `bytes` back and drops them from every cache of every core, and waits until that is done.
#[cfg(target_arch = "x86_64")]
pub fn flush(bytes: &[u8]) {
    use std::arch::x86_64::{_mm_clflush, _mm_mfence};

    let lines = bytes.iter().step_by(LINE).chain(bytes.last());

    // Plain `clflush` waits for each line on Intel processors. The standard library cannot detect
    // the faster `clflushopt`, but every processor with XSAVEC has it.
    let unordered = is_x86_feature_detected!("xsavec");
    // SAFETY: the lines are mapped, flushing leaves their contents alone, and the instruction
    // exists.
    unsafe {
        for line in lines {
            match unordered {
                true => std::arch::asm!("clflushopt [{}]", in(reg) line, options(nostack)),
                false => _mm_clflush(line),
            }
        }
        _mm_mfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn flush(_: &[u8]) {}
