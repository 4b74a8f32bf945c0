//! One device of one ggml build: what it can compute, and the queues that compute it.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::api::{Api, Handle, STATUS_SUCCESS, TYPE_F32, TYPE_I32, Tensor};
use super::library::{Libraries, in_functions, text};
use super::tensor::{Buffer, Context, Storage};
use super::types::TypeTable;
use super::{log, replays};
use crate::backend::{Target, Unsupported, placement};
use crate::quant::Format;
use crate::step::Shape;

pub struct Engine {
    pub api: &'static Api,
    pub libraries: Libraries,
    /// The device's default buffer type, which holds tensors in ggml's own layout.
    pub plain: Storage,
    types: TypeTable,
    registry: Handle,
    pub device: Handle,
}

#[repr(C)]
struct Feature {
    name: *const c_char,
    value: *const c_char,
}

impl Engine {
    pub fn open(folder: &Path, target: Target) -> Result<Self> {
        let name = target.in_ggml();
        let (libraries, index) = (Libraries::open(folder, name.backend)?, name.ordinal);
        let api = Api::bind(libraries.base)?;
        let types = TypeTable::read(libraries.base)?;
        Context::new(api, 1, 0)?;
        if in_functions(name.backend) == "cuda" {
            replays::watch(&libraries.path);
        }
        let registry = libraries.registry()?;
        // SAFETY: a registry is never freed.
        let count = unsafe { (api.backend_reg_dev_count)(registry) };
        if index >= count {
            let reason = log::first_error().unwrap_or_else(|| match (count, name.backend) {
                (0, "vulkan") => "no driver offers a GPU, and ggml takes a software device such \
                    as lavapipe only if GGML_VK_VISIBLE_DEVICES names it"
                    .to_owned(),
                _ => format!("it has {count}"),
            });
            bail!(
                "the ggml in {} finds no device {name}: {reason}",
                folder.display()
            );
        }
        // SAFETY: the index is in range, and a device is never freed.
        let (device, raw) = unsafe {
            let device = (api.backend_reg_dev_get)(registry, index);
            (device, (api.backend_dev_buffer_type)(device))
        };
        let on_host = target.threads().is_some();
        let plain = Storage { raw, on_host };
        if !on_host {
            placement::shift(|bytes| Buffer::new(api, plain, bytes));
        }
        let engine = Self {
            api,
            types,
            libraries,
            plain,
            registry,
            device,
        };
        // A build whose repacking buffers cannot be found would be timed without its fastest kernels.
        let repacks = (engine.features().iter().flatten()).any(|feature| feature == "REPACK");
        ensure!(
            !repacks || engine.extra_storages().is_some(),
            "cannot establish where this ggml repacks weights: it was built with REPACK, but \
             offers no ggml_backend_dev_get_extra_bufts"
        );
        Ok(engine)
    }

    /// Whether these are ggml's CUDA kernels, whose arithmetic is known.
    pub fn is_cuda(&self) -> bool {
        in_functions(self.libraries.name) == "cuda"
    }

    /// Whether the back end is neither ggml's CUDA code nor the CPU, for example Vulkan.
    pub fn is_other(&self) -> bool {
        !self.is_cuda() && !self.plain.on_host
    }

    /// Every device of this engine's back end.
    pub fn devices(&self) -> impl Iterator<Item = Handle> {
        // SAFETY: a registry is never freed, and each index is in range.
        unsafe {
            let indices = 0..(self.api.backend_reg_dev_count)(self.registry);
            indices.map(|index| (self.api.backend_reg_dev_get)(self.registry, index))
        }
    }

    /// Looks up a function that only some back ends offer.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    unsafe fn extension<F: Copy>(&self, name: &CStr) -> Option<F> {
        // SAFETY: a registry is never freed, and the caller answers for the type.
        unsafe {
            let address = (self.api.backend_reg_get_proc_address)(self.registry, name.as_ptr());
            (!address.is_null()).then(|| std::mem::transmute_copy::<*mut c_void, F>(&address))
        }
    }

    /// The features that the back end was built with, such as `AVX2` or `ARCHS=900`, if it lists them.
    pub fn features(&self) -> Option<Vec<String>> {
        type List = unsafe extern "C" fn(Handle) -> *const Feature;
        let mut features = Vec::new();
        // SAFETY: ggml-backend.h declares it so. The list is static, and ends with a null name.
        unsafe {
            let mut feature = self.extension::<List>(c"ggml_backend_get_features")?(self.registry);
            while let Some(name) = text(feature.as_ref()?.name) {
                features.push(match text((*feature).value) {
                    Some(value) if value != "1" => format!("{name}={value}"),
                    _ => name,
                });
                feature = feature.add(1);
            }
        }
        Some(features)
    }

    /// The buffer types that the device has besides its own, if it has a way to list them.
    fn extra_storages(&self) -> Option<Vec<Handle>> {
        type List = unsafe extern "C" fn(Handle) -> *const Handle;
        // SAFETY: ggml-backend.h declares it so. The list is static, and ends with a null.
        unsafe {
            let first = self.extension::<List>(c"ggml_backend_dev_get_extra_bufts")?(self.device);
            let types = (0..).map_while(|index| first.wrapping_add(index).as_ref().copied());
            Some(types.take_while(|raw| !raw.is_null()).collect())
        }
    }

    /// The storage that llama.cpp would repack these weights into, if any takes them.
    pub fn repacking(&self, shape: Shape) -> Result<Option<Storage>> {
        for raw in self.extra_storages().unwrap_or_default() {
            let storage = Storage { raw, ..self.plain };
            if self.computes(shape, storage)? {
                return Ok(Some(storage));
            }
        }
        Ok(None)
    }

    /// Whether the device multiplies such weights when they lie in `storage`.
    pub fn computes(&self, shape: Shape, storage: Storage) -> Result<bool> {
        let context = Context::new(self.api, 4, 0)?;
        let weights = context.weights(shape);
        // The answer for repacked weights depends on their buffer, so allocate one. It is never touched.
        let buffer = (storage != self.plain)
            .then(|| Buffer::new(self.api, storage, storage.bytes_of(self.api, weights)))
            .transpose()?;
        if let Some(buffer) = &buffer {
            buffer.place(weights, 0);
        }
        let product = context.product(weights, context.input(shape), context.ids(shape));
        Ok(self.supports(product))
    }

    pub fn supports(&self, node: Tensor) -> bool {
        // SAFETY: the device and the tensor are live.
        unsafe { (self.api.backend_dev_supports_op)(self.device, node.0) }
    }

    /// Refuses a type that this build lacks, or whose id a fork has given to a different type.
    pub fn knows(&self, format: &'static Format) -> Result<()> {
        let (id, name) = (format.id, format.name);
        let lack = match self.types.entries().find(|listed| listed.id == id) {
            None => Some(format!("has no type {id}, {name}")),
            Some(listed) => listed.difference(format),
        };
        if let Some(lack) = lack {
            bail!(Unsupported(format!("this ggml {lack}")));
        }
        // The CPU back end claims to support any type, and then calls its `vec_dot` even if that is null.
        ensure!(
            !(format.is_foreign() && self.plain.on_host) || self.has_dot(id)?,
            Unsupported(format!("this ggml has no vec_dot for {name}"))
        );
        Ok(())
    }

    fn has_dot(&self, id: u32) -> Result<bool> {
        type Get = unsafe extern "C" fn(u32) -> *const [usize; 2];
        // SAFETY: ggml-cpu.h declares it so, the ids are in the table, and the struct is longer.
        let [of_floats, of_integers, own] = unsafe {
            let get = (self.libraries.backend).function::<Get>("ggml_get_type_traits_cpu")?;
            [TYPE_F32, TYPE_I32, id].map(|id| (*get(id))[1] != 0)
        };
        ensure!(
            of_floats && !of_integers,
            "cannot establish where ggml_type_traits_cpu has vec_dot"
        );
        Ok(own)
    }

    /// The device's free bytes and total bytes.
    pub fn memory(&self) -> (usize, usize) {
        self.memory_of(self.device)
    }

    /// The free bytes and total bytes of any of [`Self::devices`].
    pub fn memory_of(&self, device: Handle) -> (usize, usize) {
        let (mut free, mut total) = (0, 0);
        // SAFETY: a device is never freed.
        unsafe { (self.api.backend_dev_memory)(device, &mut free, &mut total) };
        (free, total)
    }

    pub fn queue(&self) -> Result<Queue> {
        // SAFETY: a device is never freed, and takes no parameters.
        let raw = unsafe { (self.api.backend_dev_init)(self.device, std::ptr::null()) };
        ensure!(!raw.is_null(), "ggml could not start its back end");
        Ok(Queue { api: self.api, raw })
    }

    /// Makes an event, or returns `None` if the back end has no events.
    pub fn event(&self) -> Option<Event> {
        // SAFETY: a device is never freed.
        let raw = unsafe { (self.api.backend_event_new)(self.device) };
        (!raw.is_null()).then(|| Event { api: self.api, raw })
    }
}

/// A `ggml_backend_t`: on CUDA, a stream with its own cache of captured graphs.
pub struct Queue {
    api: &'static Api,
    pub raw: Handle,
}

impl Queue {
    /// Computes `graph`, whose tensors and their memory must be alive. On a GPU this returns once
    /// the graph is queued, and on the CPU once it is done.
    pub fn compute(&self, graph: Handle) -> Result<()> {
        // SAFETY: the queue and the graph are live, and freeing device memory waits for the work
        // that uses it.
        let status = unsafe { (self.api.backend_graph_compute_async)(self.raw, graph) };
        ensure!(
            status == STATUS_SUCCESS,
            "ggml's compute ended with status {status}"
        );
        Ok(())
    }

    pub fn finish(&self) {
        // SAFETY: the queue is live.
        unsafe { (self.api.backend_synchronize)(self.raw) };
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freed once.
        unsafe { (self.api.backend_free)(self.raw) };
    }
}

/// A ggml event, which marks a point in a queue. It records no time.
pub struct Event {
    api: &'static Api,
    raw: Handle,
}

impl Event {
    /// Records the event after all work now queued on `first`, and makes `second` wait for it.
    pub fn join(&self, first: &Queue, second: &Queue) {
        // SAFETY: all three are live, and of one device.
        unsafe {
            (self.api.backend_event_record)(self.raw, first.raw);
            if first.raw != second.raw {
                (self.api.backend_event_wait)(second.raw, self.raw);
            }
        }
    }

    /// Blocks until the device has reached the event.
    pub fn wait(&self) {
        // SAFETY: the event is live.
        unsafe { (self.api.backend_event_synchronize)(self.raw) };
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freed once.
        unsafe { (self.api.backend_event_free)(self.raw) };
    }
}
