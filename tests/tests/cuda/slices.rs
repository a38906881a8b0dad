//! Slices of device buffers, the calls of unknown length, and the types that NCCL lacks.

use leancomm::ErrorKind::{Aborted, InvalidArgument, Timeout};
use leancomm::{DataType, DeviceBuffer, ReduceOp, ReduceOp::Sum, Typed};
use leancomm_tests::{Job, fails, mentions};

use crate::support::*;

everywhere! {
    fn random_programs_on_slices_give_the_results_of_running_in_issue_order(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            let (_application, rank) = (application(&comm), comm.rank());
            let streams = [0; 3].map(|_| stream_on(&comm));
            let [mut flat, mut copy] = [4, 1].map(|parts| DeviceBuffer::<u32>::zeros(comm.place(), parts * LEN).unwrap());
            let mut model = [0u32; 4 * LEN];
            let (mut program, mut own) = (fastrand::Rng::with_seed(5), fastrand::Rng::with_seed(rank as u64));
            for _ in 0..400 {
                let (stream, start, byte) = (&streams[own.usize(..3)], program.usize(..=6) * LEN / 2, program.u8(..));
                let (comm, range) = (comm.on(stream), start..start + LEN);
                let mut slice = flat.slice_mut(range.clone()).unwrap();
                let double = |elements: &mut [u32]| elements.iter_mut().for_each(|it| *it = it.wrapping_mul(2));
                match program.u8(..12) {
                    0..4 => {
                        slice.lend(stream, |pointer| set_bytes(stream, pointer, byte)).unwrap();
                        model[range].fill(of_bytes(byte));
                    }
                    4..6 => {
                        comm.allreduce(&mut slice, Sum).unwrap();
                        double(&mut model[range]);
                    }
                    6..9 => comm.allreduce_into(&slice, &mut copy, Sum).unwrap(),
                    9 => {
                        comm.reduce_scatter_in_place(&mut flat, Sum).and(comm.allgather_in_place(&mut flat)).unwrap();
                        double(&mut model);
                    }
                    _ => assert_eq!(slice.to_vec().unwrap(), model[range]),
                }
            }
            assert_eq!(flat.to_vec().unwrap(), model);
        });
    }

    fn a_slice_waits_for_no_other_and_fails_alone(job) {
        job().run(|manager| {
            let (host, comm) = (leancomm_tests::world(&manager), warm(&manager, "gpu"));
            let mut buffer = filled(&comm, 5);
            if comm.rank() == 0 {
                let (mut front, back) = buffer.split_at_mut(LEN / 2).unwrap();
                comm.allreduce(&mut front, Sum).unwrap();
                assert_eq!(back.to_vec().unwrap(), [5; LEN / 2]);
                comm.abort();
                fails(front.to_vec(), Aborted, &[0]);
                assert_eq!(back.to_vec().unwrap(), [5; LEN / 2]);
                fails(buffer.to_vec(), Aborted, &[0]);
                fails(buffer.slice(1..=LEN), InvalidArgument, &[]);
            }
            host.barrier().unwrap();
        });
    }

    fn lengths_travel_on_the_host_between_the_gpus_collectives(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            let (mut sum, mut prompt) = (filled(&comm, 1), vec![comm.rank() as u16; 3 + 70_000 * comm.rank()]);
            comm.allreduce(&mut sum, Sum).and(comm.broadcast_vec(&mut prompt, 1)).unwrap();
            comm.allreduce(&mut sum, Sum).unwrap();
            assert!(prompt == [1; 70_003]);
            assert_eq!(comm.allgather_vec(&prompt[..comm.rank()]).unwrap(), [vec![], vec![1]]);
            assert_filled(&sum, 4);
        });
    }
}

#[test]
fn a_vec_call_has_a_deadline_even_behind_work_that_has_not_started() {
    Job::simulated(2).run(|manager| {
        let host = leancomm_tests::world(&manager);
        let comm = impatient(&manager, &host).unwrap();
        assert_sums(&comm);
        let (mut sum, gate) = (filled(&comm, 1), Gate::on(&comm, comm.stream()));
        comm.allreduce(&mut sum, Sum).unwrap();
        if comm.rank() == 0 {
            fails(comm.allgather_vec(&[1u8]), Timeout, &[1]);
        }
        host.barrier().unwrap();
        drop(gate);
    });
}

#[test]
fn a_reduction_that_one_gpu_or_nccl_lacks_is_refused_on_all_and_the_type_still_moves() {
    for capability in ["8", "9"] {
        Job::simulated(2).env_of(1, "SIM_CAPABILITY", capability).run(|manager| {
            let comm = warm(&manager, "world");
            let mut words =
                DeviceBuffer::from_slice(comm.place(), &[comm.rank() as i16; 4]).unwrap();
            mentions(fails(comm.allreduce(&mut words, Sum), InvalidArgument, &[]), "i16");
            fails(comm.allreduce(&mut filled(&comm, 1), ReduceOp::BitXor), InvalidArgument, &[]);
            comm.broadcast(&mut words, 1).unwrap();
            assert_eq!(words.to_vec().unwrap(), [1; 4]);

            // 1.0 and 2.0.
            let mut bytes = DeviceBuffer::from_slice(comm.place(), &[0x38u8; 4]).unwrap();
            let sum = comm.allreduce(&mut Typed::new(&mut bytes, DataType::F8E4M3).unwrap(), Sum);
            assert_eq!(sum.is_ok(), capability == "9");
            assert_eq!(bytes.to_vec().unwrap(), [if sum.is_ok() { 0x40 } else { 0x38 }; 4]);
        });
    }
}
