//! Modules of every kind of parameter, with real processes.

use burn::module::{Module, Param, ParamId};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::tensor::{Bool, DType, Device, Int, Tensor};
use leancomm::CommContext;
use leancomm::ErrorKind::{InvalidArgument, Mismatch, PeerLost};
use leancomm_burn::DataParallel;
use leancomm_tests::{fails, mentions, processes, world};

#[derive(Module, Debug)]
struct Mixed {
    counts: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
    /// Used by all ranks, by one, and by none.
    layers: Vec<Linear>,
    tied: [Param<Tensor<1>>; 2],
    half: Param<Tensor<1>>,
    frozen: Param<Tensor<1>>,
    norm: BatchNorm,
}

fn values<const D: usize>(tensor: &Tensor<D>) -> Vec<f32> {
    tensor.to_data().iter().collect()
}

fn mixed(rank: usize, device: &Device) -> Mixed {
    let (own, norm) =
        (|| Tensor::<1>::full([2], rank as i32 + 1, device), BatchNormConfig::new(2).init(device));
    norm.forward(Tensor::<3>::full([2, 2, 1], 10 * (rank as i32 + 1), device));
    let tied = Param::from_tensor(own());
    Mixed {
        counts: Param::initialized(ParamId::new(), own().int()),
        mask: Param::initialized(ParamId::new(), own().equal_elem(1)),
        layers: (0..3).map(|_| LinearConfig::new(2, 1).init(device)).collect(),
        tied: [tied.clone(), tied],
        half: Param::from_tensor(own().cast(DType::F16)),
        frozen: Param::from_tensor(own()).set_require_grad(false),
        norm,
    }
}

fn check_mixed(comm: &CommContext, device: &Device) {
    let (parallel, model) = DataParallel::new(comm, mixed(comm.rank(), device)).unwrap();
    assert!(
        model.counts.to_data().iter::<i64>().eq([1, 1])
            && model.mask.to_data().iter::<bool>().all(|set| set)
    );
    assert_eq!(
        [&model.tied[1], &model.half, &model.frozen].map(|param| values(param)),
        [[1.0; 2]; 3]
    );
    assert_eq!((model.half.dtype(), model.frozen.is_require_grad()), (DType::F16, false));
    assert_eq!(values(&model.norm.running_mean.value_sync()), [1.0; 2]);
    let both = comm.allgather_vec(&values(&model.layers[2].weight)).unwrap();
    assert_eq!(both[0], both[1]);

    let factor = 2.0 * (comm.rank() + 1) as f32;
    let input = Tensor::<2>::full([1, 2], factor, device);
    let outputs =
        model.layers[..1 + comm.rank()].iter().map(|layer| layer.forward(input.clone()).sum());
    let others = model.tied[0].val()
        + model.tied[1].val()
        + model.half.val().cast(DType::F32)
        + model.frozen.val();
    let loss = outputs.fold((others * factor).sum(), |loss, output| loss + output);
    let mut gradients = GradientsParams::from_grads(loss.backward(), &model);
    parallel.average(&model, &mut gradients).unwrap();

    let of_layer =
        |layer: usize| gradients.get::<2>(model.layers[layer].weight.id).as_ref().map(values);
    assert_eq!([0, 1, 2].map(of_layer), [Some(vec![3.0; 2]), Some(vec![2.0; 2]), None]);
    let of = |param: &Param<Tensor<1>>| gradients.get::<1>(param.id).as_ref().map(values);
    assert_eq!(
        [&model.tied[0], &model.half, &model.frozen].map(of),
        [Some(vec![6.0; 2]), Some(vec![3.0; 2]), None]
    );
    burn::optim::AdamConfig::new().init().step(0.1, model, gradients);
}

#[test]
fn all_ranks_start_from_rank_0_and_average_whatever_any_has() {
    processes(2, |manager| check_mixed(&world(&manager), &Device::flex().autodiff()));
}

#[test]
fn averaging_changes_no_other_handle_of_a_gradient() {
    processes(2, |manager| {
        let (comm, device) = (world(&manager), Device::flex());
        let (parallel, model) =
            DataParallel::new(&comm, LinearConfig::new(1, 2).init(&device)).unwrap();
        let (kept, id, mut gradients) = (
            Tensor::<2>::full([1, 2], comm.rank() as i32, &device),
            model.weight.id,
            GradientsParams::new(),
        );
        gradients.register(id, kept.clone());
        parallel.average(&model, &mut gradients).unwrap();
        assert_eq!(
            [&kept, &gradients.get(id).unwrap()].map(values),
            [[comm.rank() as f32; 2], [0.5; 2]]
        );
    });
}

#[test]
fn a_rank_whose_module_differs_or_that_has_gone_is_named() {
    processes(3, |manager| {
        let (comm, device) = (world(&manager), Device::flex().autodiff());
        let layer = |has_bias| vec![LinearConfig::new(2, 3).with_bias(has_bias).init(&device)];
        mentions(
            fails(DataParallel::new(&comm, layer(comm.rank() != 1)), Mismatch, &[1]),
            "\"0.bias\", [3] x f32",
        );

        let (parallel, model) = DataParallel::new(&comm, layer(true)).unwrap();
        if comm.rank() != 2 {
            let outcome = parallel.average(&model, &mut GradientsParams::new());
            mentions(fails(outcome, PeerLost, &[2]), "DataParallel::average");
        }
    });
}

#[test]
fn copies_of_a_parameter_that_share_its_id_stay_what_they_are() {
    processes(2, |manager| {
        let (comm, device) = (world(&manager), Device::flex().autodiff());
        let weight =
            Param::from_tensor(Tensor::<2>::from_data([[1.0, 2.0]], &device) + comm.rank() as f32);
        let copies = vec![
            weight.clone().set_require_grad(false),
            weight.clone().map(|all| all.transpose()),
            weight.clone().map(|all| all * 2.0),
            weight,
        ];
        let (_, copies) = DataParallel::new(&comm, copies).unwrap();
        assert_eq!(
            copies.iter().map(|copy| values(copy)).collect::<Vec<_>>(),
            [[1.0, 2.0], [1.0, 2.0], [2.0, 4.0], [1.0, 2.0]]
        );
        assert_eq!(
            (copies[0].is_require_grad(), copies[1].dims(), copies[3].is_require_grad()),
            (false, [2, 1], true)
        );
    });
}

#[test]
fn a_weighted_average_ignores_a_rank_without_a_batch() {
    processes(3, |manager| {
        let (comm, device) = (world(&manager), Device::flex());
        let (parallel, model) =
            DataParallel::new(&comm, LinearConfig::new(1, 2).init(&device)).unwrap();
        let (value, weight) = [(2.0, 3.0), (f32::NAN, 0.0), (6.0, 1.0)][comm.rank()];
        let (bias, mut gradients) = (model.bias.as_ref().unwrap().id, GradientsParams::new());
        gradients.register(model.weight.id, Tensor::<2>::full([1, 2], value, &device));
        if weight == 0.0 {
            gradients.register(bias, Tensor::<1>::full([2], value, &device));
        }
        parallel.average_weighted(&model, &mut gradients, weight).unwrap();
        assert_eq!(values(&gradients.get::<2>(model.weight.id).unwrap()), [3.0; 2]);
        assert!(gradients.get::<1>(bias).is_none());

        let negative = parallel.average_weighted(&model, &mut gradients, weight - 0.5);
        fails(negative, InvalidArgument, &[1]);
    });
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs two GPUs"]
fn modules_and_gradients_go_through_nccl() {
    processes(2, |manager| {
        let rank = manager.rank();
        let comm = manager.create("gpus", leancomm::Place::Cuda(rank)).unwrap();
        check_mixed(&comm, &Device::cuda(rank).autodiff());
    });
}
