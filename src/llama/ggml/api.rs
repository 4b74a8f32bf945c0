//! The part of `libggml-base` that qgemv uses. Its structs change between versions, so all but the
//! smallest stay opaque.

use std::ffi::{c_char, c_int, c_void};

pub use super::library::Handle;
use crate::system::functions;

/// Values of `enum ggml_type`.
pub const TYPE_F32: u32 = 0;
pub const TYPE_F16: u32 = 1;
pub const TYPE_I32: u32 = 26;
pub const TYPE_I64: u32 = 27;

/// The type ids above, with the names that a build must give them.
pub const NAMED_TYPES: [(u32, &str); 4] = [
    (TYPE_F32, "f32"),
    (TYPE_F16, "f16"),
    (TYPE_I32, "i32"),
    (TYPE_I64, "i64"),
];

pub const USAGE_WEIGHTS: c_int = 1;
pub const STATUS_SUCCESS: c_int = 0;
pub const SORT_ORDER_DESC: c_int = 1;
pub const ROPE_TYPE_NEOX: c_int = 2;
pub const ROPE_TYPE_MROPE: c_int = 8;
pub const ROPE_TYPE_IMROPE: c_int = 40;
pub const HINT_HADAMARD: c_int = 1;
pub const PREC_F32: c_int = 10;

pub type Logger = unsafe extern "C" fn(level: c_int, text: *const c_char, user: *mut c_void);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Tensor(pub Handle);

impl Tensor {
    /// For an operand that may be left out.
    pub const NONE: Self = Self(std::ptr::null_mut());
}

#[repr(C)]
pub struct InitParams {
    pub mem_size: usize,
    pub mem_buffer: *mut c_void,
    pub no_alloc: bool,
}

functions! {
    Api, "ggml_":
    fn init(InitParams) -> Handle;
    fn free(Handle);
    fn get_mem_size(Handle) -> usize;
    fn get_no_alloc(Handle) -> bool;
    fn tensor_overhead() -> usize;
    fn graph_overhead_custom(usize, bool) -> usize;
    fn new_tensor_3d(Handle, u32, i64, i64, i64) -> Handle;
    fn mul_mat(Handle, Handle, Handle) -> Handle;
    fn mul_mat_id(Handle, Handle, Handle, Handle) -> Handle;
    fn new_graph_custom(Handle, usize, bool) -> Handle;
    fn build_forward_expand(Handle, Handle);

    fn backend_reg_dev_count(Handle) -> usize;
    fn backend_reg_dev_get(Handle, usize) -> Handle;
    fn backend_reg_get_proc_address(Handle, *const c_char) -> *mut c_void;
    fn backend_dev_init(Handle, *const c_char) -> Handle;
    fn backend_dev_memory(Handle, *mut usize, *mut usize);
    fn backend_dev_buffer_type(Handle) -> Handle;
    fn backend_dev_supports_op(Handle, Handle) -> bool;

    fn backend_buft_get_alloc_size(Handle, Handle) -> usize;
    fn backend_buft_alloc_buffer(Handle, usize) -> Handle;
    fn backend_buffer_free(Handle);
    fn backend_buffer_get_base(Handle) -> *mut u8;
    fn backend_buffer_set_usage(Handle, c_int);
    // Older builds declare this function as void, so its status is ignored.
    fn backend_tensor_alloc(Handle, Handle, *mut u8);
    fn backend_tensor_set(Handle, *const u8, usize, usize);
    fn backend_tensor_get(Handle, *mut u8, usize, usize);
    fn backend_tensor_copy(Handle, Handle);

    fn backend_free(Handle);
    fn backend_graph_compute_async(Handle, Handle) -> c_int;
    fn backend_synchronize(Handle);
    fn backend_event_new(Handle) -> Handle;
    fn backend_event_free(Handle);
    fn backend_event_record(Handle, Handle);
    fn backend_event_wait(Handle, Handle);
    fn backend_event_synchronize(Handle);

    optional:
    fn version() -> *const c_char;
    fn commit() -> *const c_char;
    fn backend_dev_name(Handle) -> *const c_char;
    fn backend_dev_description(Handle) -> *const c_char;
    fn backend_buft_get_max_size(Handle) -> usize;
    // A dense product by itself needs none of the functions below.
    fn op_desc(Tensor) -> *const c_char;
    fn get_data(Tensor) -> *mut c_void;
    fn backend_view_init(Tensor);
    fn add(Handle, Tensor, Tensor) -> Tensor;
    fn add_id(Handle, Tensor, Tensor, Tensor) -> Tensor;
    fn mul(Handle, Tensor, Tensor) -> Tensor;
    fn div(Handle, Tensor, Tensor) -> Tensor;
    fn scale(Handle, Tensor, f32) -> Tensor;
    fn clamp(Handle, Tensor, f32, f32) -> Tensor;
    fn sum_rows(Handle, Tensor) -> Tensor;
    fn rms_norm(Handle, Tensor, f32) -> Tensor;
    fn set_output(Tensor);
    fn norm(Handle, Tensor, f32) -> Tensor;
    fn gelu(Handle, Tensor) -> Tensor;
    fn tanh(Handle, Tensor) -> Tensor;
    fn fill(Handle, Tensor, f32) -> Tensor;
    fn soft_max(Handle, Tensor) -> Tensor;
    fn graph_nodes(Handle) -> *mut Tensor;
    fn argsort(Handle, Tensor, c_int) -> Tensor;
    fn get_rows(Handle, Tensor, Tensor) -> Tensor;
    fn set_rows(Handle, Tensor, Tensor, Tensor) -> Tensor;
    fn swiglu_split(Handle, Tensor, Tensor) -> Tensor;
    fn geglu_split(Handle, Tensor, Tensor) -> Tensor;
    fn swiglu_oai(Handle, Tensor, Tensor, f32, f32) -> Tensor;
    fn reshape_3d(Handle, Tensor, i64, i64, i64) -> Tensor;
    fn cpy(Handle, Tensor, Tensor) -> Tensor;
    fn gated_delta_net(Handle, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, i64) -> Tensor;
    fn repeat_4d(Handle, Tensor, i64, i64, i64, i64) -> Tensor;
    fn view_4d(Handle, Tensor, i64, i64, i64, i64, usize, usize, usize, usize) -> Tensor;
    fn permute(Handle, Tensor, c_int, c_int, c_int, c_int) -> Tensor;
    fn rope_ext(
        Handle, Tensor, Tensor, Tensor, c_int, c_int, c_int, f32, f32, f32, f32, f32, f32
    ) -> Tensor;
    fn flash_attn_ext(Handle, Tensor, Tensor, Tensor, Tensor, f32, f32, f32) -> Tensor;
    fn flash_attn_ext_rows(Handle, Tensor, Tensor, Tensor, Tensor, Tensor, f32, f32, f32) -> Tensor;
    fn rope_set_truncate(Tensor, bool) -> Tensor;
    fn prec_set_acc(Tensor, c_int) -> bool;
    fn flash_attn_ext_set_prec(Tensor, c_int);
    fn flash_attn_ext_add_sinks(Tensor, Tensor);
    fn flash_attn_ext_set_n_kv_max(Tensor, i32);
    fn rope_multi(
        Handle, Tensor, Tensor, Tensor, c_int, *mut c_int, c_int, c_int, f32, f32, f32, f32, f32, f32
    ) -> Tensor;
    fn rope_set_offset(Tensor, c_int) -> Tensor;
    fn nelements(Tensor) -> i64;
    fn prec_set_src(Tensor, c_int, c_int) -> bool;
    fn glu(Handle, Tensor, c_int, bool) -> Tensor;
    fn glu_split(Handle, Tensor, Tensor, c_int) -> Tensor;
    fn swiglu_clamp(Handle, Tensor, Tensor, f32) -> Tensor;
    fn gallocr_new(Handle) -> Handle;
    fn gallocr_alloc_graph(Handle, Handle) -> bool;
    fn gallocr_free(Handle);
    fn mul_mat_set_hint(Tensor, c_int);
    fn is_contiguous(Tensor) -> bool;
    fn reshape_4d(Handle, Tensor, i64, i64, i64, i64) -> Tensor;
    fn cont_2d(Handle, Tensor, i64, i64) -> Tensor;
    fn cast(Handle, Tensor, u32) -> Tensor;
    fn transpose(Handle, Tensor) -> Tensor;
    fn concat(Handle, Tensor, Tensor, c_int) -> Tensor;
    fn ssm_conv(Handle, Tensor, Tensor) -> Tensor;
    fn silu(Handle, Tensor) -> Tensor;
    fn sigmoid(Handle, Tensor) -> Tensor;
    fn softplus(Handle, Tensor) -> Tensor;
    fn fill_inplace(Handle, Tensor, f32) -> Tensor;
    fn arange(Handle, f32, f32, f32) -> Tensor;
    fn scale_bias(Handle, Tensor, f32, f32) -> Tensor;
}
