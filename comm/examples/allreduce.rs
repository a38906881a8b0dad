//! Every rank contributes its number, and all of them get the sum.

use leancomm::{CommContextManager, Place, ReduceOp};

fn main() -> leancomm::Result<()> {
    let manager = CommContextManager::from_env()?;
    let comm = manager.create("world", Place::Cpu)?;

    let mut data = vec![comm.rank() as f32; 1024];
    comm.allreduce(&mut data, ReduceOp::Sum)?;
    println!("rank {} of {} has the sum {}", comm.rank(), comm.size(), data[0]);
    Ok(())
}
