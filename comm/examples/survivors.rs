//! A training loop that loses a rank, agrees on the last finished step, and goes on.
//!
//! ```sh
//! leancomm run -n 4 --keep-going -- target/release/examples/survivors
//! ```
//!
//! Rank 0 dies in the middle, unless an argument names another. The survivors share its data out,
//! and end with the weights that one process would have.

use leancomm::{CommContext, CommContextManager, Place, ReduceOp, Result};

const STEPS: u64 = 200;
const SAMPLES: usize = 120;
const TRUTH: [f64; 3] = [2.0, -1.0, 0.5];

#[derive(Clone, Copy, Default)]
struct State {
    steps_done: u64,
    weights: [f64; 3],
}

impl State {
    /// Of the squared error of a parabola, on one of `shares` shares of the samples.
    fn gradient(&self, share: usize, shares: usize) -> [f64; 3] {
        let mut gradient = [0.0; 3];
        for sample in (share..SAMPLES).step_by(shares) {
            let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
            let powers = [1.0, x, x * x];
            let error: f64 =
                (0..3).map(|index| (self.weights[index] - TRUTH[index]) * powers[index]).sum();
            (0..3).for_each(|index| gradient[index] += error * powers[index] / SAMPLES as f64);
        }
        gradient
    }

    fn descend(&mut self, gradient: [f64; 3]) {
        (0..3).for_each(|index| self.weights[index] -= gradient[index]);
        self.steps_done += 1;
    }

    /// A rank can die after some have finished a step, and before others have. All go on from the
    /// rank that has come furthest. They receive into a copy, which a further failure may corrupt.
    fn catch_up(&mut self, comm: &CommContext) -> Result<()> {
        let mut steps = vec![0; comm.size()];
        comm.allgather(&[self.steps_done], &mut steps)?;
        let furthest = (0..comm.size()).max_by_key(|&rank| steps[rank]).unwrap_or(0);
        let mut weights = self.weights;
        comm.broadcast(&mut weights, furthest)?;
        *self = Self { steps_done: steps[furthest], weights };
        Ok(())
    }

    fn train(&mut self, comm: &CommContext, dies: bool) -> Result<()> {
        self.catch_up(comm)?;
        if comm.rank() == 0 {
            println!("ranks {:?} go on from step {}", comm.world_ranks(), self.steps_done);
        }
        while self.steps_done < STEPS {
            if dies && self.steps_done == STEPS / 2 {
                std::process::exit(1);
            }
            let mut gradient = self.gradient(comm.rank(), comm.size());
            comm.allreduce(&mut gradient, ReduceOp::Sum)?;
            self.descend(gradient);
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let victim = std::env::args().nth(1).map_or(Ok(0), |rank| rank.parse())?;
    let manager = CommContextManager::from_env()?;
    let (mut comm, mut state) = (manager.create("dp", Place::Cpu)?, State::default());

    while let Err(error) = state.train(&comm, manager.rank() == victim && manager.world_size() > 1)
    {
        eprintln!("rank {}: {error}", manager.rank());
        comm = comm.recover("dp", &error)?;
    }

    let mut alone = State::default();
    (0..STEPS).for_each(|_| alone.descend(alone.gradient(0, 1)));
    assert!((0..3).all(|index| (state.weights[index] - alone.weights[index]).abs() < 1e-9));
    println!("rank {} has finished with the weights {:.3?}", manager.rank(), state.weights);
    Ok(())
}
