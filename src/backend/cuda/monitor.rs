//! Reads a GPU's state through NVML. It never changes a setting.

use std::ffi::OsStr;

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};

use super::driver::Context;
use crate::record::DeviceState;
use crate::system::process::children;

const THROTTLES: [(ThrottleReasons, &str); 5] = [
    (ThrottleReasons::SW_POWER_CAP, "power cap"),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "power brake"),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, "heat"),
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, "overheating"),
    (ThrottleReasons::HW_SLOWDOWN, "hardware slowdown"),
];

pub struct Monitor {
    nvml: Nvml,
    index: u32,
}

impl Monitor {
    /// Opens the context's GPU, or returns `None` without NVML. NVML numbers devices differently
    /// from CUDA, so the device is found by UUID.
    pub fn open(context: &Context) -> Option<Self> {
        let nvml = Nvml::builder()
            .lib_path(OsStr::new("libnvidia-ml.so.1"))
            .init()
            .ok()?;
        let uuid = u128::from_be_bytes(context.device.uuid().ok()?.bytes.map(|byte| byte as u8));
        let wanted = format!("GPU{uuid:032x}");
        let uuid_of = |index| nvml.device_by_index(index)?.uuid();
        let is_ours =
            |&index: &u32| uuid_of(index).is_ok_and(|uuid| uuid.replace('-', "") == wanted);
        let index = (0..nvml.device_count().ok()?).find(is_ours)?;
        Some(Self { nvml, index })
    }

    pub fn driver_version(&self) -> Option<String> {
        self.nvml.sys_driver_version().ok()
    }

    pub fn device(&self) -> Option<Device<'_>> {
        self.nvml.device_by_index(self.index).ok()
    }

    /// The joules that the card has used since its driver was loaded.
    pub fn joules(&self) -> Option<f64> {
        Some(self.device()?.total_energy_consumption().ok()? as f64 / 1e3)
    }

    pub fn state(&self) -> Option<DeviceState> {
        let device = self.device()?;
        let reasons = device
            .current_throttle_reasons()
            .unwrap_or(ThrottleReasons::NONE);
        let active = THROTTLES.iter().filter(|(flag, _)| reasons.contains(*flag));
        let processes = device
            .running_compute_processes()
            .map_or(0, |list| list.len());
        Some(DeviceState {
            sm_mhz: device.clock_info(Clock::SM).ok(),
            memory_mhz: device.clock_info(Clock::Memory).ok(),
            celsius: device.temperature(TemperatureSensor::Gpu).ok(),
            throttle: active.map(|(_, name)| name.to_string()).collect(),
            // Subtract a count rather than match process ids: in a container NVML gives the host's ids.
            other_processes: processes.saturating_sub(1 + children()),
        })
    }
}
