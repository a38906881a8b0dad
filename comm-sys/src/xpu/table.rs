//! The shim's table, as `shim.cc` lays it out. Any change to either file needs a new [`VERSION`].

#![allow(missing_docs)]

use std::ffi::{c_char, c_int, c_void};

/// The version of the table, which is its first field in every version.
pub const VERSION: u32 = 1;

/// The code for an exception out of the SDK.
pub const THREW: c_int = c_int::MIN;
/// The code for something that the SDK lacks.
pub const LACKING: c_int = c_int::MIN + 1;

/// A stream, an event, a BKCL context, or an address on a device.
pub type Handle = *mut c_void;

macro_rules! numbered {
    ($($name:ident { $($variant:ident),* })*) => {$(
        /// In the shim's numbering, which it translates into the SDK's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(i32)]
        pub enum $name { $($variant),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }
    )*};
}

numbered! {
    Type { F16, Bf16, F32, F64, I8, U8, I32, U32, I64, U64 }
    Op { Sum, Prod, Min, Max, Avg }
    Function { AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, Send, Recv }
    Direction { Upload, Download, Within }
}

/// One of the SDK's libraries: an address within it, and its size when the shim was built.
#[repr(C)]
pub(super) struct Linked {
    pub address: usize,
    pub bytes: u64,
}

/// Each function that returns an integer returns 0 on success. An `Option` is `None` if the SDK
/// lacks that call.
#[repr(C)]
pub struct Table {
    version: u32,
    pub id_bytes: u32,
    types: u32,
    ops: u32,
    /// The runtime, and BKCL.
    pub(super) linked: [Linked; 2],
    /// A static text, or null.
    pub runtime_error: unsafe extern "C" fn(code: c_int) -> *const c_char,
    pub library_error: unsafe extern "C" fn(code: c_int) -> *const c_char,
    pub device_count: unsafe extern "C" fn(*mut c_int) -> c_int,
    pub current_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    pub set_device: unsafe extern "C" fn(c_int) -> c_int,
    pub pci_address: unsafe extern "C" fn(device: c_int, *mut u64) -> c_int,
    pub die_on_card: unsafe extern "C" fn(device: c_int, *mut u64) -> c_int,
    pub stream_create: unsafe extern "C" fn(*mut Handle) -> c_int,
    pub stream_destroy: unsafe extern "C" fn(Handle) -> c_int,
    pub stream_wait: unsafe extern "C" fn(Handle) -> c_int,
    pub stream_wait_event: unsafe extern "C" fn(stream: Handle, event: Handle) -> c_int,
    pub event_create: unsafe extern "C" fn(*mut Handle) -> c_int,
    pub event_record: unsafe extern "C" fn(event: Handle, stream: Handle) -> c_int,
    pub event_wait: unsafe extern "C" fn(Handle) -> c_int,
    /// No public source gives the code for "not ready".
    pub event_query: Option<unsafe extern "C" fn(Handle) -> c_int>,
    pub allocate: unsafe extern "C" fn(*mut Handle, bytes: u64) -> c_int,
    pub deallocate: unsafe extern "C" fn(Handle) -> c_int,
    /// It runs at once, in no stream's order.
    pub copy: unsafe extern "C" fn(to: Handle, from: Handle, u64, Direction) -> c_int,
    pub copy_async:
        Option<unsafe extern "C" fn(Handle, Handle, u64, Direction, stream: Handle) -> c_int>,
    pub unique_id: unsafe extern "C" fn(*mut u8) -> c_int,
    pub init_rank: unsafe extern "C" fn(*mut Handle, rank: c_int, size: c_int, *const u8) -> c_int,
    pub destroy_context: unsafe extern "C" fn(Handle) -> c_int,
    pub abort_context: Option<unsafe extern "C" fn(Handle) -> c_int>,
    pub group_start: unsafe extern "C" fn() -> c_int,
    pub group_end: unsafe extern "C" fn() -> c_int,
    pub call: unsafe extern "C" fn(
        context: Handle,
        function: Function,
        from: Handle,
        to: Handle,
        count: u64,
        element: Type,
        op: Op,
        root_or_peer: c_int,
        stream: Handle,
    ) -> c_int,
}

impl Table {
    pub fn has_type(&self, element: Type) -> bool {
        self.types >> element as u32 & 1 == 1
    }

    pub fn has_op(&self, op: Op) -> bool {
        self.ops >> op as u32 & 1 == 1
    }
}
