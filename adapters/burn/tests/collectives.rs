//! The operations on single tensors, with real processes.

use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Device, Int, Tensor, TensorData};
use leancomm::ErrorKind::{InvalidArgument, Mismatch, PeerLost};
use leancomm::ReduceOp::{Avg, Max, Min, Sum};
use leancomm::{CommContext, CommContextManager};
use leancomm_burn::*;
use leancomm_tests::{fails, mentions, processes, world};

#[track_caller]
fn assert_same<const D: usize, K: Basic>(actual: Tensor<D, K>, expected: Tensor<D, K>) {
    assert_eq!(actual.to_data(), expected.to_data());
}

/// Compares each operation, on two ranks or more, with what burn computes from all ranks' inputs.
fn check_operations(comm: &CommContext, device: &Device) {
    let (rank, size) = (comm.rank(), comm.size());
    let (last, next, previous) = (size - 1, (rank + 1) % size, (rank + size - 1) % size);
    // Not contiguous, and unlike in each element.
    let of = |rank: usize| {
        let all = Tensor::arange(0..6 * (size * size) as i64, device).float() + 1000 * rank as i32;
        all.reshape([3 * size, 2 * size]).transpose()
    };
    let own = of(rank);
    let sum = (1..size).fold(of(0), |sum, rank| sum + of(rank));
    assert_same(allreduce(comm, own.clone(), Sum).unwrap(), sum.clone());
    assert_same(broadcast(comm, own.clone(), last).unwrap(), of(last));
    let reduced = reduce(comm, own.clone(), Max, 0).unwrap().map(Tensor::into_data);
    assert_eq!(reduced, (rank == 0).then(|| of(last).into_data()));

    for dim in [0, 1] {
        let share = |tensor: Tensor<2>| tensor.chunk(size, dim).remove(rank);
        let all = Tensor::cat((0..size).map(of).collect(), dim);
        assert_same(allgather(comm, own.clone(), dim).unwrap(), all.clone());
        assert_same(reduce_scatter(comm, own.clone(), dim, Sum).unwrap(), share(sum.clone()));
        let shares = Tensor::cat((0..size).map(of).map(share).collect(), dim);
        assert_same(alltoall(comm, own.clone(), dim).unwrap(), shares);
        let gathered = gather(comm, own.clone(), dim, last).unwrap().map(Tensor::into_data);
        assert_eq!(gathered, (rank == last).then(|| all.into_data()));
        let source = if rank == last { own.clone() } else { share(own.zeros_like()) };
        assert_same(scatter(comm, source, dim, last).unwrap(), share(of(last)));
    }

    // Rank `r` has `r` columns, so rank 0 has none.
    let columns = |from: usize, len| match len {
        0 => Tensor::<2>::empty([2 * size, 0], device),
        _ => of(from).narrow(1, 0, len),
    };
    let lens = Vec::from_iter(0..size);
    let all = Tensor::cat((0..size).map(|rank| columns(rank, rank)).collect(), 1);
    assert_same(allgatherv(comm, columns(rank, rank), -1, &lens).unwrap(), all);
    let sent = Tensor::cat((0..size).map(|to| columns(rank, to)).collect(), 1);
    let received = alltoallv(comm, sent, 1, &lens, &vec![rank; size]).unwrap();
    assert_eq!(received.dims(), [2 * size, rank * size]);
    if rank > 0 {
        assert_same(received, Tensor::cat((0..size).map(|from| columns(from, rank)).collect(), 1));
    }

    assert_same(sendrecv(comm, own.clone(), next, previous).unwrap(), of(previous));
    match rank {
        0 => send(comm, own.clone(), 1).unwrap(),
        1 => assert_same(recv(comm, own.clone(), 0).unwrap(), of(0)),
        _ => {}
    }
    assert_same(own, of(rank));
}

#[test]
fn each_operation_gives_what_burn_computes_and_leaves_its_input_alone() {
    processes(3, |manager| check_operations(&world(&manager), &Device::flex()));
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs two GPUs"]
fn each_operation_goes_through_nccl() {
    processes(2, |manager| {
        let comm = manager.create("gpus", leancomm::Place::Cuda(manager.rank())).unwrap();
        check_operations(&comm, &Device::cuda(manager.rank()));
        let elsewhere = Tensor::<1>::ones([1], &Device::flex());
        mentions(fails(allreduce(&comm, elsewhere, Sum), InvalidArgument, &[]), "the tensor is on");
    });
}

#[test]
fn results_keep_the_type_and_the_device() {
    processes(2, |manager| {
        let (comm, device) = (world(&manager), Device::flex().autodiff());
        let own = Tensor::<1>::full([3], 2 * comm.rank() as i32 + 1, &device);
        for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
            let mean = allreduce(&comm, own.clone().cast(dtype), Avg).unwrap();
            assert_eq!((mean.dtype(), mean.is_autodiff()), (dtype, true));
            assert!(mean.to_data().iter::<f32>().eq([2.0; 3]));
        }
        use DType::{I8, I16, I32, I64, U8, U16, U32, U64};
        for dtype in [I8, I16, I32, I64, U8, U16, U32, U64] {
            let sum: Tensor<1, Int> = allreduce(&comm, own.clone().int().cast(dtype), Sum).unwrap();
            assert_eq!(sum.to_data(), TensorData::from([4; 3]).convert_dtype(dtype));
        }
        let truth = Tensor::<1, Bool>::from_data([true, comm.rank() == 0, false], &device);
        let reduced = |op| allreduce(&comm, truth.clone(), op).unwrap().to_data();
        assert!(reduced(Min).iter::<bool>().eq([true, false, false]));
        assert!(reduced(Max).iter::<bool>().eq([true, true, false]));
        let all = allgather(&comm, truth, 0).unwrap().to_data();
        assert!(all.iter::<bool>().eq([true, true, false, true, false, false]));

        let nothing = Tensor::<2>::empty([2, 0], &device);
        assert_eq!(allgather(&comm, nothing, 0).unwrap().dims(), [4, 0]);
    });
}

#[test]
fn bad_arguments_are_refused_by_name() {
    let (comm, device) = (world(&CommContextManager::local(1).unwrap()[0]), Device::flex());
    let refused = |outcome, text| mentions(fails::<Tensor<2>>(outcome, InvalidArgument, &[]), text);
    let ones = || Tensor::<2>::ones([3, 2], &device);
    refused(allgather(&comm, ones(), 2), "leancomm_burn::allgather");
    refused(allgather(&comm, ones(), -3), "2 dimensions has no dimension -3");
    refused(broadcast(&comm, ones(), 1), "leancomm_burn::broadcast");
    refused(allgatherv(&comm, ones(), 0, &[2]), "leancomm_burn::allgatherv");
    refused(allgatherv(&comm, ones(), 0, &[usize::MAX]), "more than 2^40 elements");
    refused(allreduce(&comm, ones().autodiff().require_grad() * 2.0, Sum), "has no gradient");
    let quantized = ones().quantize_dynamic(&device.settings().quantization.scheme);
    refused(allgather(&comm, quantized, 1), "dequantized");
    mentions(fails(allreduce(&comm, ones().bool(), Sum), InvalidArgument, &[]), "Min and Max");
    assert_same(allreduce(&comm, ones(), Sum).unwrap(), ones());
}

#[test]
fn a_refused_call_is_not_mistaken_for_the_next() {
    processes(2, |manager| {
        let (comm, device) = (world(&manager), Device::flex());
        let scatter = |len| reduce_scatter(&comm, Tensor::<1>::ones([len], &device), 0, Sum);
        if comm.rank() == 1 {
            mentions(fails(scatter(3), InvalidArgument, &[]), "cannot share a dimension of 3");
        }
        assert_eq!(scatter(4).unwrap_err().kind(), Mismatch);
    });
}

#[test]
fn errors_name_the_call_and_the_rank() {
    processes(3, |manager| {
        let (comm, device) = (world(&manager), Device::flex());
        let other = manager.create("other", leancomm::Place::Cpu).unwrap();
        let own = Tensor::<1>::ones([1 + usize::from(comm.rank() == 1)], &device);
        mentions(fails(allreduce(&comm, own, Sum), Mismatch, &[1]), "leancomm_burn::allreduce");
        if comm.rank() != 2 {
            let outcome = allgather(&other, Tensor::<1>::ones([1], &device), 0);
            mentions(fails(outcome, PeerLost, &[2]), "leancomm_burn::allgather");
        }
    });
}
