//! The pool of device contexts, and their workspace.

use leancomm::ErrorKind::{AlreadyExists, InvalidArgument};
use leancomm::{CommContextManager, DeviceContext, HostBuffer, Place, Stream};
use leancomm_tests::{Gate, Job, assert_sums, fails, world};

fn manager() -> CommContextManager {
    CommContextManager::local(1).unwrap().remove(0)
}

fn device() -> DeviceContext {
    manager().pool().get(Place::Cpu).unwrap()
}

#[test]
fn all_threads_get_the_same_context() {
    let manager = manager();
    let devices: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..8).map(|_| scope.spawn(|| manager.pool().get(Place::Cpu).unwrap())).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let _closed = Gate::on(devices[0].stream());
    drop(devices[0].workspace(64, devices[0].stream()).unwrap());
    for device in &devices {
        assert!(!device.stream().record().unwrap().is_done());
        assert_eq!((device.place(), device.workspace_bytes()), (Place::Cpu, 64));
    }
}

#[test]
fn a_stream_can_be_adopted_before_first_use_only() {
    let (manager, compute) = (manager(), Stream::new(Place::Cpu).unwrap());
    manager.pool().adopt(&compute).and(manager.pool().adopt(&compute)).unwrap();
    let _closed = Gate::on(&compute);
    assert!(!manager.pool().get(Place::Cpu).unwrap().stream().record().unwrap().is_done());
    fails(manager.pool().adopt(&Stream::new(Place::Cpu).unwrap()), AlreadyExists, &[]);
}

#[test]
fn communicators_never_allocate_the_workspace() {
    Job::of(2).env("LEANCOMM_WORKSPACE_BYTES", "16M").run(|manager| {
        let device = manager.pool().get(Place::Cpu).unwrap();
        assert_sums(&world(&manager).on(device.stream()), 1 << 20);
        assert_eq!(device.workspace_bytes(), 0);

        let before = manager.footprint().host_bytes();
        assert_eq!(device.workspace(1, device.stream()).unwrap().bytes(), 1);
        assert_eq!(device.workspace_bytes(), 16 << 20);
        assert_eq!(manager.footprint().host_bytes(), before + (16 << 20));
    });
}

#[test]
fn a_lease_is_reused_in_stream_order() {
    let device = device();
    let gate = Gate::on(device.stream());
    let mut seen = HostBuffer::from(vec![0u32; 100]);
    for call in 0..100 {
        let mut lease = device.workspace(4096, device.stream()).unwrap();
        lease.launch(move |scratch: &mut [u32]| scratch.fill(call)).unwrap();
        lease
            .launch_with(&mut seen, move |seen, scratch: &mut [u32]| {
                seen[call as usize] = scratch[1023]
            })
            .unwrap();
    }
    assert_eq!(device.workspace_bytes(), 4096);
    gate.open();
    assert_eq!(
        device.workspace(4096, device.stream()).unwrap().write::<u32>().unwrap(),
        [99; 1024]
    );
    assert!(seen.read().unwrap().iter().copied().eq(0..100));
}

#[test]
fn memory_in_use_is_not_leased_again_and_ties_no_streams_together() {
    let (device, other) = (device(), Stream::new(Place::Cpu).unwrap());
    let gate = Gate::on(device.stream());
    device
        .workspace(64, device.stream())
        .unwrap()
        .launch(|scratch: &mut [u8]| scratch.fill(1))
        .unwrap();

    let mut leases = [(); 2].map(|()| device.workspace(64, &other).unwrap());
    leases[0].write::<u8>().unwrap().fill(2);
    leases[1].write::<u8>().unwrap().fill(3);
    gate.open();
    device.stream().synchronize().unwrap();
    assert_eq!(leases.each_mut().map(|lease| lease.write::<u8>().unwrap()[63]), [2, 3]);

    // The first block is idle now, and free for any stream.
    drop(device.workspace(64, &other).unwrap());
    assert_eq!(device.workspace_bytes(), 3 * 64);
}

#[test]
fn the_workspace_grows_in_place_of_its_old_block() {
    let device = device();
    let gate = Gate::on(device.stream());
    for bytes in [0, 7, 40 << 20, 100, 80 << 20] {
        let mut lease = device.workspace(bytes, device.stream()).unwrap();
        let task = move |scratch: &mut [f64]| {
            assert_eq!(scratch.len(), bytes / 8);
            scratch.fill(1.0);
        };
        lease.launch(task).unwrap();
    }
    gate.open();
    device.stream().synchronize().unwrap();
    assert_eq!(device.workspace_bytes(), 80 << 20);
    fails(device.workspace(usize::MAX, device.stream()), InvalidArgument, &[]);
}
