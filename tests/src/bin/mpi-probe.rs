//! A rank that uses both leancomm and MPI. Its arguments are the steps to take, in order: `env`,
//! `init`, `world`, `halves` and `finalize`. It prints how each manager came out.

use leancomm::CommContextManager;
use mpi::collective::SystemOperation;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives};

fn main() {
    let (mut universe, mut report) = (None, String::new());
    for step in std::env::args().skip(1) {
        let manager = match step.as_str() {
            "init" | "finalize" => {
                universe = (step == "init").then(mpi::initialize).flatten();
                continue;
            }
            "env" => CommContextManager::from_env(),
            "world" => CommContextManager::from_mpi(&SimpleCommunicator::world()),
            _ => {
                let world = SimpleCommunicator::world();
                let half = world
                    .split_by_color_with_key(Color::with_value(world.rank() % 2), -world.rank())
                    .unwrap();
                CommContextManager::from_mpi(&half)
                    .inspect(|manager| assert_eq!(manager.rank(), half.rank() as usize))
            }
        };
        report += &match manager {
            Ok(manager) => {
                leancomm_tests::assert_sums(&leancomm_tests::world(&manager), 100_000);
                format!("{step} of {}; ", manager.world_size())
            }
            Err(error) => format!("{error:?}; "),
        };
    }
    if let Some(universe) = universe {
        let mut ranks = 0;
        universe.world().all_reduce_into(&1, &mut ranks, SystemOperation::sum());
        report += &format!("MPI of {ranks}");
    }
    report.push('\n');
    print!("{report}");
}
