//! Says what keeps a cold row from the roof, from its times alone.
//!
//! A row's *loss* is its time minus the time of its bytes at the roof. The cost of a launch is
//! taken to be the loss of a kernel that only reads those bytes. The *hot* run is the same kernel
//! with its weights in the last-level cache.

use crate::record::{Diagnosis, Limit, Timing};

/// From this share of the roof on, little is left to explain.
const AT_ROOF: f64 = 0.8;

/// A median this many times the low end of its interval is mostly due to other work on the machine,
/// which can only add time.
const DISTURBED: f64 = 1.5;

/// A read-only kernel that takes this many times the roof's time, launch aside, was disturbed too.
const DISTURBED_READING: f64 = 3.0;

/// The longest plausible launch. Any further loss of the read-only kernel has another cause.
const LONGEST_LAUNCH_US: f64 = 10.0;

/// Staging x and reducing the sums each cost about as much as the launch itself. So a loss of up to
/// this many launches is fixed cost, and a loss of `MANY_LAUNCHES` is mostly something else.
const FEW_LAUNCHES: f64 = 3.0;
const MANY_LAUNCHES: f64 = 5.0;

/// Below this occupancy an SM's schedulers have two warps each at most, and mostly wait.
const STARVED: f64 = 0.15;

/// The multiples of the read-only kernel's time that count as close to it, and as far from it.
const LIKE_READING: f64 = 1.1;
const FAR_FROM_READING: f64 = 1.5;

/// The ratios of hot to cold time that show that memory matters little to a kernel, or much.
const HOT_NO_GAIN: f64 = 0.8;
const HOT_GAIN: f64 = 0.65;

/// The share of the roof's time that a hot read must save to show that the tensor stayed cached.
const CACHED_SAVING: f64 = 0.25;

/// Whether `bytes` of weights may stay in a last-level cache. On Hopper only half of L2 is near.
pub fn may_stay_cached(bytes: usize, cache_bytes: usize) -> bool {
    2 * bytes <= cache_bytes
}

/// The share of the cold time that the hot run takes, if its weights really stayed in the cache.
pub fn hot_share(cold: &Timing, hot: &Timing, bytes: u64) -> Option<f64> {
    let saving = cold.read_us? - hot.read_us?;
    (saving >= CACHED_SAVING * roof_us(cold, bytes)).then_some(hot.us / cold.us)
}

fn roof_us(timing: &Timing, bytes: u64) -> f64 {
    bytes as f64 / timing.roof_gbps / 1e3
}

/// The diagnosis of a row whose first one rested on a roof that a disturbance had lowered.
pub fn withdrawn(timing: &Timing, bytes: u64) -> Diagnosis {
    Diagnosis {
        limit: Limit::Unclear,
        evidence: format!("{:.1} us, roof {:.1}", timing.us, roof_us(timing, bytes)),
        advice: REPEAT.into(),
    }
}

/// Diagnoses a cold pass of `products` GEMVs that read `bytes`. `hot` comes from [`hot_share`].
pub fn diagnose(timing: &Timing, bytes: u64, products: usize, hot: Option<f64>) -> Diagnosis {
    let (us, roof) = (timing.us, roof_us(timing, bytes));
    let longest_launch = LONGEST_LAUNCH_US * products as f64;
    let mut evidence = format!("{us:.1} us, roof {roof:.1}");
    let (limit, advice) = match timing.read_us {
        _ if roof >= AT_ROOF * us => (Limit::Memory, ""),
        _ if us >= DISTURBED * timing.us_low => {
            evidence += &format!(", some samples {:.1}", timing.us_low);
            (Limit::Unclear, REPEAT)
        }
        Some(read) if read - longest_launch >= DISTURBED_READING * roof => {
            evidence += &format!(", read-only {read:.1}");
            (Limit::Unclear, REPEAT)
        }
        Some(read) => {
            evidence += &format!(", read-only {read:.1}");
            if let Some(share) = hot {
                evidence += &format!(", hot {:.1}", share * us);
            }
            if let Some(resources) = timing.resources {
                let (percent, registers) = (100.0 * resources.occupancy, resources.registers);
                evidence += &format!("; {percent:.0}% occupancy, {registers} registers");
                if resources.spill_bytes > 0 {
                    evidence += &format!(", {} B spilled", resources.spill_bytes);
                }
            }
            let launch = (read - roof).clamp(0.0, longest_launch);
            off_roof(timing, (us - roof) / launch, us / read, hot)
        }
        None => (Limit::Unclear, ""),
    };
    Diagnosis {
        limit,
        evidence,
        advice: advice.to_owned(),
    }
}

const REPEAT: &str = "measure again on a quieter machine";

/// The limit and advice for a kernel whose loss equals `launches` launches, and whose time is
/// `reads` times the read-only kernel's.
fn off_roof(timing: &Timing, launches: f64, reads: f64, hot: Option<f64>) -> (Limit, &'static str) {
    let occupancy = timing.resources.map(|resources| resources.occupancy);
    let work = match timing.resources {
        Some(resources) if resources.spill_bytes > 0 => "keep the spilled values in registers",
        _ => "",
    };
    if launches <= FEW_LAUNCHES {
        return (Limit::Latency, "merge the tensors that share an x");
    }
    if reads <= LIKE_READING {
        return (Limit::Memory, "");
    }
    if occupancy.is_some_and(|occupancy| occupancy < STARVED) {
        return (Limit::Latency, "split each row among more warps");
    }
    match hot {
        Some(share) if share <= HOT_GAIN => (Limit::Latency, "keep more loads in flight"),
        _ if launches < MANY_LAUNCHES => {
            (Limit::Unclear, "measure a larger shape with qgemv shape")
        }
        Some(share) if share >= HOT_NO_GAIN => (Limit::Compute, work),
        // There are enough warps to hide the memory's latency, or the loss is too large for latency.
        None if occupancy.is_some() || reads >= FAR_FROM_READING => (Limit::Compute, work),
        _ => (Limit::Unclear, ""),
    }
}

#[cfg(test)]
mod tests {
    use super::Limit::*;
    use super::*;
    use crate::record::Resources;

    fn timing(us: f64, read_us: f64, occupancy: Option<f64>) -> Timing {
        Timing {
            us,
            us_low: us,
            roof_gbps: 3250.0,
            read_us: Some(read_us),
            resources: occupancy.map(|occupancy| Resources {
                registers: 32,
                spill_bytes: 0,
                shared_bytes: 0,
                occupancy,
            }),
            ..Timing::default()
        }
    }

    /// The bytes of a q4_0 matrix with K = 4096.
    fn bytes(rows: u64) -> u64 {
        rows * 2304
    }

    #[test]
    fn an_h100_s_times_fall_under_their_causes() {
        for (what, rows, us, read, occupancy, hot, expected) in [
            ("naive", 4096, 226.0, 4.5, 0.015, Some(0.9), Latency),
            ("naive", 11008, 226.0, 9.4, 0.04, None, Latency),
            ("naive", 128256, 1288.0, 93.0, 0.47, None, Compute),
            ("soa-smem", 1024, 8.7, 2.2, 0.12, Some(0.9), Latency),
            ("soa-smem", 4096, 21.0, 4.5, 0.48, Some(0.97), Compute),
            ("padded", 4096, 9.4, 4.5, 0.48, Some(0.8), Unclear),
            ("padded", 128256, 150.0, 93.0, 1.0, None, Compute),
            ("dp4a", 1024, 3.7, 2.2, 0.5, Some(0.85), Latency),
            ("dp4a", 11008, 11.7, 9.4, 0.5, None, Latency),
            ("dp4a", 128256, 98.0, 93.0, 0.5, None, Memory),
            ("overlap", 1024, 2.0, 2.2, 0.27, Some(0.9), Latency),
            ("overlap", 11008, 9.0, 9.4, 0.27, None, Memory),
        ] {
            let found = diagnose(&timing(us, read, Some(occupancy)), bytes(rows), 1, hot);
            assert_eq!(found.limit, expected, "{what} on {rows} rows");
        }
    }

    #[test]
    fn without_resources_the_hot_run_decides_or_a_small_loss_stays_unclear() {
        let limit = |us, hot| diagnose(&timing(us, 93.0, None), bytes(128256), 1, hot).limit;
        assert_eq!(limit(127.0, None), Unclear);
        assert_eq!(limit(127.0, Some(0.9)), Compute);
        assert_eq!(limit(127.0, Some(0.7)), Unclear);
        assert_eq!(limit(127.0, Some(0.4)), Latency);
        assert_eq!(limit(300.0, None), Compute);
    }

    #[test]
    fn a_slow_reader_of_a_large_tensor_is_not_taken_for_a_slow_launch() {
        let limit =
            |products| diagnose(&timing(1350.0, 1300.0, None), 3_250_000_000, products, None).limit;
        assert_eq!((limit(1), limit(224)), (Memory, Latency));
    }

    #[test]
    fn a_time_that_other_work_stretched_is_not_blamed_on_the_kernel() {
        let mut timing = timing(300.0, 93.0, None);
        timing.us_low = 100.0;
        assert_eq!(diagnose(&timing, bytes(128256), 1, None).limit, Unclear);
    }

    #[test]
    fn a_stall_that_held_up_the_reader_too_is_not_blamed_on_the_memory() {
        let found = diagnose(&timing(1800.0, 3500.0, None), bytes(128256), 1, None);
        assert_eq!((found.limit, &*found.advice), (Unclear, REPEAT));
    }

    #[test]
    fn a_hot_run_counts_only_if_reading_got_faster() {
        let cold = timing(20.0, 9.4, None);
        let share = |read_us| hot_share(&cold, &timing(15.0, read_us, None), bytes(11008));
        assert_eq!((share(6.0), share(9.0)), (Some(0.75), None));
    }

    #[test]
    fn the_evidence_gives_the_figures_and_spills_set_the_advice() {
        let mut timing = timing(21.0, 4.5, Some(0.48));
        timing.resources.as_mut().unwrap().spill_bytes = 64;
        let found = diagnose(&timing, bytes(4096), 1, Some(0.9));
        assert_eq!(
            found.evidence,
            "21.0 us, roof 2.9, read-only 4.5, hot 18.9; 48% occupancy, 32 registers, 64 B spilled"
        );
        assert!(found.advice.contains("spilled"));
        // Without spills, the times alone do not say what to change.
        timing.resources = None;
        assert_eq!(diagnose(&timing, bytes(4096), 1, Some(0.9)).advice, "");
    }
}
