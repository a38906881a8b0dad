//! Element types that are known at run time, and host memory that another crate owns.

use std::sync::mpsc::{TryRecvError, channel};

use bytemuck::{cast_slice, cast_slice_mut};
use leancomm::DataType::{Bool, F8E4M3, F8E5M2, F32, I16, U8, U32};
use leancomm::ErrorKind::{InvalidArgument, Mismatch};
use leancomm::ReduceOp::{Avg, BitAnd, BitOr, BitXor, Max, Min, Prod, Sum};
use leancomm::half::bf16;
use leancomm::{CommContext, DataType, Element, HostBuffer, Place, Stream, Typed};
use leancomm_tests::{Gate, Job, assert_sums, fails, mentions, processes, world};

/// Sums the two ranks' `inputs`, with the type known at run time on each rank in turn.
#[track_caller]
fn assert_sum<T: Element + PartialEq + std::fmt::Debug>(
    comm: &CommContext,
    inputs: [T; 2],
    sum: T,
) {
    for typed_rank in 0..2 {
        let mut data = [inputs[comm.rank()]; 3];
        if comm.rank() == typed_rank {
            let bytes: &mut [u8] = cast_slice_mut(&mut data);
            comm.allreduce(&mut Typed::new(bytes, DataType::of::<T>()).unwrap(), Sum).unwrap();
        } else {
            comm.allreduce(&mut data, Sum).unwrap();
        }
        assert_eq!(data, [sum; 3]);
    }
}

#[test]
fn a_run_time_type_is_the_static_type_to_a_peer() {
    processes(2, |manager| {
        let (comm, own) = (world(&manager), manager.rank());
        assert_sum(&comm, [1.5, 2.0].map(bf16::from_f32), bf16::from_f32(3.5));
        assert_sum(&comm, [0.25f64, -1.0], -0.75);
        assert_sum(&comm, [i16::MAX, 1], i16::MIN);
        assert_sum(&comm, [255u16, 1], 256);
        assert_sum(&comm, [-5isize, 2], -3);
        assert_sum(&comm, [u32::MAX as usize, 1], 1 << 32);

        // Counts are in elements, and not in bytes.
        let (src, mut dst) = (vec![-300 * (own as i16 + 1); own + 1], [0i16; 3]);
        let src = Typed::new(cast_slice::<_, u8>(&src), I16).unwrap();
        let mut typed = Typed::new(cast_slice_mut::<_, u8>(&mut dst), I16).unwrap();
        comm.allgatherv(&src, &mut typed, &[1, 2]).unwrap();
        assert_eq!(dst, [-300, -600, -600]);

        // Types of one size still differ.
        let mut flags = HostBuffer::from(vec![1u8]);
        comm.allreduce(&mut Typed::new(&mut flags, [U8, Bool][own]).unwrap(), Max).unwrap();
        mentions(fails(flags.read(), Mismatch, &[1]), "allreduce(max, 1 x bool)");
    });
}

#[test]
fn bytes_that_do_not_fit_their_type_are_refused() {
    processes(2, |manager| {
        let (comm, mut words) = (world(&manager), [0x0101_0101u32; 4]);
        let bytes: &mut [u8] = cast_slice_mut(&mut words);
        let mut owned = HostBuffer::from(vec![1u8; 16]);
        let start = owned.read().unwrap().as_ptr().align_offset(4);
        for (from, to, reason) in
            [(0, 7, "7 bytes are no whole number of f32"), (2, 10, "misaligned: f32 needs")]
        {
            mentions(fails(Typed::new(&mut bytes[from..to], F32), InvalidArgument, &[]), reason);
            let slice = owned.slice(start + from..start + to).unwrap();
            mentions(fails(Typed::new(&slice, F32), InvalidArgument, &[]), reason);
        }
        comm.allreduce(&mut Typed::new(&mut bytes[1..1], F32).unwrap(), Sum).unwrap();

        let mut slice = owned.slice_mut(start..start + 8).unwrap();
        let mut dst = Typed::new(&mut slice, U32).unwrap();
        let outcome = comm.allreduce_into(&Typed::new(&bytes[..8], F32).unwrap(), &mut dst, Sum);
        mentions(fails(outcome, InvalidArgument, &[]), "of f32, but dst has elements of u32");
        assert_eq!((&*bytes, owned.read().unwrap()), (&[1; 16][..], &[1; 16][..]));
        assert_sums(&comm, 3);
    });
}

#[test]
fn an_op_that_a_type_lacks_is_refused() {
    processes(2, |manager| {
        let (comm, mut word) = (world(&manager), [manager.rank() as u32]);
        for (data_type, op, reason) in [
            (Bool, Sum, "bool reduces only by min, max and the bit ops"),
            (Bool, Prod, "bool reduces only"),
            (Bool, Avg, "bool reduces only"),
            (F32, BitAnd, "bitand is for integers and bool only"),
            (F8E4M3, BitOr, "bitor is for integers"),
            (F8E5M2, BitXor, "bitxor is for integers"),
            (I16, Avg, "floating point only"),
        ] {
            let mut typed = Typed::new(cast_slice_mut::<_, u8>(&mut word), data_type).unwrap();
            mentions(fails(comm.allreduce(&mut typed, op), InvalidArgument, &[]), reason);
        }
        assert_eq!(word, [comm.rank() as u32]);
        assert_sums(&comm, 3);
    });
}

#[test]
fn bools_reduce_as_logic_and_fp8_rounds_once_and_saturates() {
    let cases = [
        (Bool, Min, [1, 1, 0], 0),
        (Bool, Max, [0, 0, 1], 1),
        (Bool, BitAnd, [1, 1, 1], 1),
        (Bool, BitOr, [1, 0, 1], 1),
        (Bool, BitXor, [1, 0, 1], 0),
        // 16 + 1 + 1 and 8 + 1 + 1: rounding after each step would lose both ones.
        (F8E4M3, Sum, [0x58, 0x38, 0x38], 0x59),
        (F8E5M2, Sum, [0x48, 0x3c, 0x3c], 0x49),
        // 17 and 19 are ties, which go to 16 and 20.
        (F8E4M3, Sum, [0x58, 0x38, 0], 0x58),
        (F8E4M3, Sum, [0x59, 0x38, 0], 0x5a),
        // The largest values are 0x7e and 0x7b. Only the result saturates.
        (F8E4M3, Sum, [0x7e, 0x7e, 0x7e], 0x7e),
        (F8E5M2, Prod, [0x7b, 0xfb, 0x7b], 0xfb),
        (F8E4M3, Sum, [0x7e, 0x7e, 0xfe], 0x7e),
        (F8E5M2, Avg, [0x7b, 0x7b, 0x7b], 0x7b),
        (F8E4M3, Min, [0x38, 0xb8, 0xd8], 0xd8),
    ];
    for layout in ["aaa", "aab", "abc"] {
        Job::of(3).on(layout).run(|manager| {
            let comm = world(&manager);
            for (data_type, op, inputs, expected) in cases {
                for len in [1, 100_001] {
                    let mut bytes: Vec<u8> = vec![inputs[comm.rank()]; len];
                    comm.allreduce(&mut Typed::new(&mut bytes, data_type).unwrap(), op).unwrap();
                    assert!(bytes == vec![expected; len], "{op} of {data_type} {inputs:x?}");
                }
            }
        });
    }
}

#[test]
#[allow(unsafe_code)]
fn foreign_memory_is_not_copied_and_its_owner_outlives_the_queued_work() {
    struct Owner(Vec<u32>, std::sync::mpsc::Sender<Vec<u32>>);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.1.send(self.0.clone()).unwrap();
        }
    }
    processes(2, |manager| {
        let (comm, (sender, dropped)) = (world(&manager), channel());
        let mut owner = Owner(vec![1; 4], sender);
        let pointer = owner.0.as_mut_ptr();
        // SAFETY: the owner has the elements, and is given away.
        let mut buffer = unsafe { HostBuffer::from_raw_parts(pointer, 4, owner) }.unwrap();
        assert_eq!(buffer.read().unwrap().as_ptr(), pointer);

        let gate = Gate::on(comm.stream());
        comm.allreduce(&mut buffer.slice_mut(1..).unwrap(), Sum).unwrap();
        drop(buffer);
        assert_eq!(dropped.try_recv(), Err(TryRecvError::Empty));
        gate.open();
        assert_eq!(dropped.iter().collect::<Vec<_>>(), [[1, 2, 2, 2]]);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_foreign_vec_is_not_taken_for_the_buffer_and_bad_pointers_are_refused() {
    let mut owner = vec![1u32, 2, 3, 4];
    let (pointer, null) = (owner.as_mut_ptr(), std::ptr::null_mut());
    for (pointer, len, reason) in [
        (null, 1, "0x0 is not an address for u32"),
        (pointer.wrapping_byte_add(2), 1, "is not an address for u32"),
        (pointer, (1 << 38) + 1, "1 TiB"),
        (pointer, usize::MAX, "1 TiB"),
    ] {
        // SAFETY: the call is documented to refuse these.
        let outcome = unsafe { HostBuffer::from_raw_parts(pointer, len, ()) };
        mentions(fails(outcome, InvalidArgument, &[]), reason);
    }
    // SAFETY: there are no elements.
    assert_eq!(unsafe { HostBuffer::from_raw_parts(null, 0, ()) }.unwrap().read().unwrap(), []);

    // SAFETY: the owner has the elements, and is given away.
    let mut middle = unsafe { HostBuffer::from_raw_parts(pointer.add(1), 2, owner) }.unwrap();
    Stream::new(Place::Cpu).unwrap().launch_with(&mut middle, |data| data.reverse()).unwrap();
    assert_eq!(middle.into_vec().unwrap(), [3, 2]);
}
