//! The collectives on tensors of every type and layout, against candle's own operations.

use candle_core::{DType, Device, Result, Storage, Tensor};
use leancomm::ErrorKind::{InvalidArgument, Mismatch};
use leancomm::ReduceOp::{Max, Sum};
use leancomm::{CommContext, ErrorKind};
use leancomm_candle::*;
use leancomm_tests::{mentions, processes, world};

const TYPES: [DType; 9] = [
    DType::U8,
    DType::I16,
    DType::U32,
    DType::I32,
    DType::I64,
    DType::F16,
    DType::BF16,
    DType::F32,
    DType::F64,
];

/// A matrix of 6 by 3 small numbers that tell the rank and the place.
fn input(rank: usize) -> Tensor {
    Tensor::arange(rank as f32 * 20.0, rank as f32 * 20.0 + 18.0, &Device::Cpu)
        .and_then(|all| all.reshape((6, 3)))
        .unwrap()
}

/// The same values as a view of a larger storage: contiguous, transposed, or with gaps. The second
/// is that storage.
fn view(values: &Tensor, dtype: DType, layout: usize) -> Result<(Tensor, Tensor)> {
    let padded =
        |tensor: &Tensor, dim| tensor.pad_with_zeros(dim, 1, 2)?.contiguous()?.to_dtype(dtype);
    Ok(match layout {
        0 => padded(values, 0).and_then(|whole| Ok((whole.narrow(0, 1, 6)?, whole)))?,
        1 => padded(&values.t()?, 0).and_then(|whole| Ok((whole.narrow(0, 1, 3)?.t()?, whole)))?,
        _ => padded(values, 1).and_then(|whole| Ok((whole.narrow(1, 1, 3)?, whole)))?,
    })
}

#[track_caller]
fn assert_same(got: &Tensor, expected: &Tensor) {
    let values = |tensor: &Tensor| {
        (
            tensor.dims().to_vec(),
            tensor
                .to_dtype(DType::F64)
                .and_then(|all| all.flatten_all()?.to_vec1::<f64>())
                .unwrap(),
        )
    };
    assert_eq!(values(got), values(expected));
}

#[track_caller]
fn refusal<T>(outcome: Result<T>, kind: ErrorKind) -> leancomm::Error {
    let error = cause(&outcome.err().expect("the call fails").context("more").bt())
        .expect("it is leancomm's")
        .clone();
    assert_eq!(error.kind(), kind, "{error}");
    error
}

fn check_all(comm: &CommContext, dtype: DType, layout: usize) -> Result<()> {
    let (own, all) = (comm.rank(), [0, 1, 2].map(input));
    let (sum, tensor) = (Tensor::stack(&all, 0)?.sum(0)?, view(&all[own], dtype, layout)?.0);
    assert_same(&allreduce(comm, &tensor, Sum)?, &sum);
    assert_eq!(allreduce(comm, &tensor, Max)?.dtype(), dtype);
    for dim in 0..2 {
        let (joined, share) =
            (Tensor::cat(&all, dim)?, |whole: &Tensor| whole.chunk(3, dim).unwrap().remove(own));
        assert_same(&allgather(comm, &tensor, dim)?, &joined);
        assert_same(&reduce_scatter(comm, &tensor, dim, Sum)?, &share(&sum));
        assert_same(&alltoall(comm, &tensor, dim)?, &Tensor::cat(&all.each_ref().map(share), dim)?);
        assert_same(
            &scatter(comm, &if own == 1 { tensor.clone() } else { share(&tensor) }, dim, 1)?,
            &share(&all[1]),
        );
        assert_eq!(
            gather(comm, &tensor, dim, 2)?.inspect(|got| assert_same(got, &joined)).is_some(),
            own == 2
        );

        // Rank r has r rows, and gets r from each.
        let uneven = Tensor::cat(&[all[1].narrow(dim, 0, 1)?, all[2].narrow(dim, 0, 2)?], dim)?;
        assert_same(&allgatherv(comm, &tensor.narrow(dim, 0, own)?, dim, &[0, 1, 2])?, &uneven);
        let dealt = alltoallv(comm, &tensor.narrow(dim, 0, 3)?, dim, &[0, 1, 2], &[own; 3])?;
        assert_same(
            &dealt,
            &Tensor::cat(
                &all.each_ref().map(|whole| whole.narrow(dim, own / 2, own).unwrap()),
                dim,
            )?,
        );
    }
    assert_same(&sendrecv(comm, &tensor, (own + 1) % 3, (own + 2) % 3)?, &all[(own + 2) % 3]);
    assert_same(&tensor, &all[own]);

    let in_place = |call: &dyn Fn(&Tensor) -> Result<()>, expected: &Tensor| -> Result<()> {
        let (tensor, whole) = view(&all[own], dtype, layout)?;
        call(&tensor)
            .and_then(|()| view(expected, dtype, layout))
            .map(|(_, expected)| assert_same(&whole, &expected))
    };
    in_place(&|tensor| allreduce_in_place(comm, tensor, Sum), &sum)?;
    in_place(&|tensor| broadcast_in_place(comm, tensor, 1), &all[1])?;
    in_place(
        &|tensor| reduce_in_place(comm, tensor, Sum, 0),
        if own == 0 { &sum } else { &all[own] },
    )?;
    in_place(
        &|tensor| {
            if own == 0 {
                (1..3).try_for_each(|peer| send(comm, tensor, peer))
            } else {
                recv_in_place(comm, tensor, 0)
            }
        },
        &all[0],
    )
}

#[test]
fn every_operation_works_on_every_type_and_layout() {
    processes(3, |manager| {
        let comm = world(&manager);
        for (dtype, layout) in
            TYPES.into_iter().flat_map(|dtype| (0..3).map(move |layout| (dtype, layout)))
        {
            // The ranks need not have the same layout.
            check_all(&comm, dtype, (layout + comm.rank()) % 3)
                .unwrap_or_else(|error| panic!("{dtype:?}, layout {layout}: {error}"));
        }
    });
}

#[test]
fn contiguous_data_stays_where_it_is_and_scalars_and_empty_tensors_work() {
    processes(2, |manager| {
        let (comm, tensor) = (world(&manager), input(manager.rank()));
        let address = || match &*tensor.storage_and_layout().0 {
            Storage::Cpu(storage) => storage.as_slice::<f32>().unwrap().as_ptr(),
            _ => unreachable!(),
        };
        let before = address();
        allreduce_in_place(&comm, &tensor, Max).unwrap();
        assert_eq!(address(), before);

        let scalar = Tensor::new(1.5f32, &Device::Cpu).unwrap();
        assert_eq!(allreduce(&comm, &scalar, Sum).unwrap().to_scalar::<f32>().unwrap(), 3.0);
        let empty = tensor.narrow(0, 6, 0).and_then(|none| none.narrow(1, 2, 1)).unwrap();
        allreduce_in_place(&comm, &empty, Sum).unwrap();
        assert_eq!(allgather(&comm, &empty, 1).unwrap().dims(), [0, 2]);
    });
}

#[test]
fn a_refusal_says_why_and_keeps_the_ranks_in_step() {
    processes(2, |manager| {
        let (comm, tensor) = (world(&manager), input(0));
        let short = Tensor::from_raw_buffer(&[0; 2], DType::F4, &[4], &Device::Cpu).unwrap();
        mentions(
            refusal(allreduce(&comm, &short, Sum), InvalidArgument),
            "f4 can be moved, but not reduced",
        );
        mentions(
            refusal(reduce_scatter(&comm, &tensor, 1, Sum), InvalidArgument),
            "2 ranks cannot share a dimension of 3",
        );
        mentions(
            refusal(allgatherv(&comm, &tensor, 0, &[usize::MAX, 1]), InvalidArgument),
            "more than 2^40",
        );
        let repeated = tensor.broadcast_as((2, 6, 3)).unwrap();
        mentions(refusal(allreduce_in_place(&comm, &repeated, Sum), InvalidArgument), "overlap");
        assert!(allgather(&comm, &tensor, 2).is_err());
        assert_same(&allreduce(&comm, &repeated, Max).unwrap(), &repeated);

        // Refused on one rank only, whose next call must not be taken for this one.
        if comm.rank() == 1 {
            refusal(allreduce(&comm, &short, Sum), InvalidArgument);
        }
        assert_eq!(refusal(allreduce(&comm, &tensor, Sum), Mismatch).ranks(), [1]);
    });
}

#[test]
fn a_view_with_gaps_in_every_dimension_is_written_and_its_gaps_are_not() {
    processes(2, |manager| {
        let comm = world(&manager);
        for keeps_last in [true, false] {
            let whole = Tensor::arange(0u32, 3 * 4 * 5 * 6, &Device::Cpu)
                .unwrap()
                .reshape((3, 4, 5, 6))
                .unwrap();
            let inner = (0..4).fold(whole.clone(), |view, dim| {
                view.narrow(dim, 1, dim + 1 + usize::from(dim == 0)).unwrap()
            });
            let view = if keeps_last {
                inner
            } else {
                inner.narrow(3, 0, 1).and_then(|one| one.squeeze(3)).unwrap()
            };
            let inside = view.flatten_all().unwrap().to_vec1::<u32>().unwrap();
            allreduce_in_place(&comm, &view.transpose(0, 2).unwrap(), Sum).unwrap();
            let expected =
                (0..360).map(|value| if inside.contains(&value) { 2 * value } else { value });
            assert_eq!(
                whole.flatten_all().unwrap().to_vec1::<u32>().unwrap(),
                Vec::from_iter(expected)
            );
        }
    });
}

/// candle has no operations on some of the types.
fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    use candle_core::CpuStorage::*;
    match &*tensor.storage_and_layout().0 {
        Storage::Cpu(F4(bytes) | F6E2M3(bytes) | F6E3M2(bytes) | F8E8M0(bytes)) => bytes.clone(),
        Storage::Cpu(F8E4M3(elements)) => elements.iter().map(|it| it.to_bits()).collect(),
        _ => unreachable!(),
    }
}

#[test]
fn fp8_and_microscaling_tensors_keep_their_bits() {
    processes(2, |manager| {
        let (comm, own) = (world(&manager), manager.rank());
        let types = [DType::F8E4M3, DType::F8E8M0, DType::F6E2M3, DType::F6E3M2, DType::F4];
        for (dtype, bits) in types.into_iter().zip([8, 8, 6, 6, 4]) {
            // Two rows of four, with a NaN of fp8.
            let bytes =
                |rank: usize| Vec::from_iter((0..bits).map(|at| (255 - at - 20 * rank) as u8));
            let new =
                || Tensor::from_raw_buffer(&bytes(own), dtype, &[2, 4], &Device::Cpu).unwrap();
            let all = allgather(&comm, &new(), 0).unwrap();
            assert_eq!((all.dims(), all.dtype()), (&[4, 4][..], dtype));
            assert_eq!(bytes_of(&all), [bytes(0), bytes(1)].concat());
            let rows = allgatherv(&comm, &new().narrow(0, own, 2 - own).unwrap(), 0, &[2, 1]);
            assert_eq!(bytes_of(&rows.unwrap()), [&bytes(0), &bytes(1)[bits / 2..]].concat());
            assert_eq!(
                bytes_of(&sendrecv(&comm, &new(), 1 - own, 1 - own).unwrap()),
                bytes(1 - own)
            );
            let tensor = new();
            broadcast_in_place(&comm, &tensor, 1).unwrap();
            assert_eq!(bytes_of(&tensor), bytes(1));
            if own == 0 { send(&comm, &new(), 1) } else { recv_in_place(&comm, &tensor, 0) }
                .unwrap();
            assert_eq!(bytes_of(&tensor), bytes(1 - own));
            if bits < 8 {
                refusal(allgather(&comm, &tensor, 1), InvalidArgument);
                refusal(broadcast_in_place(&comm, &tensor.t().unwrap(), 0), InvalidArgument);
            }
        }
    });
}

#[test]
fn shapes_are_compared_on_request() {
    processes(3, |manager| {
        let comm = |key| manager.create(key, leancomm::Place::Cpu).unwrap();
        let own = input(0).reshape(if manager.rank() == 1 { (3, 6) } else { (6, 3) }).unwrap();
        allreduce(&comm("unchecked"), &own, Sum).unwrap();
        compare_shapes(true);
        check_all(&comm("alike"), DType::F32, manager.rank()).unwrap();

        let error = refusal(allreduce(&comm("a"), &own, Sum), Mismatch);
        assert_eq!(error.ranks(), [1]);
        mentions(error, " allreduce of [3, 6] x f32");
        let error = refusal(broadcast_in_place(&comm("b"), &own, 0), Mismatch);
        mentions(error, " broadcast_in_place of [3, 6] x f32");
        let messages = comm("c");
        match manager.rank() {
            // It may or may not learn of the abort.
            0 => drop(send(&messages, &own, 1)),
            1 => {
                mentions(refusal(recv_in_place(&messages, &own, 0), Mismatch), "sends [6, 3] x f32")
            }
            _ => {}
        }
    });
}
