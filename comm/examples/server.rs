//! A tensor-parallel server on tokio. Rank 0 takes the requests, and the others idle between them,
//! with no deadline.
//!
//! While the ranks decode a request, each sends its shard of the KV cache to the next rank, which
//! keeps it as a replica. Tokens and replicas are checked against one process.

use std::time::Duration;

use leancomm::{
    CommContext, CommContextManager, ContextOptions, HostBuffer, Place, ReduceOp, Result,
};
use tokio::sync::{mpsc, oneshot};

const VOCABULARY: usize = 64;
/// For each token of a prompt, in one rank's shard of the cache.
const ENTRIES: usize = 1 << 14;
const NEW_TOKENS: usize = 6;
const CACHE: u32 = 1;

type Request = (Vec<u32>, oneshot::Sender<Vec<u32>>);

fn prefill(shard: usize, prompt: &[u32]) -> Vec<u32> {
    let entry =
        |index: usize| prompt[index / ENTRIES].wrapping_mul((2 * (index + shard) + 1) as u32);
    (0..prompt.len() * ENTRIES).map(entry).collect()
}

/// One shard's part of the next token's scores.
fn scores(cache: &[u32], token: u32) -> Vec<u32> {
    let score = |word| {
        let entries = cache.iter().skip(word).step_by(61);
        entries.fold(token, |sum, entry| (sum.rotate_left(3) ^ entry).wrapping_mul(2_654_435_761))
    };
    (0..VOCABULARY).map(score).collect()
}

fn best(scores: &[u32]) -> u32 {
    (0..VOCABULARY).max_by_key(|&word| scores[word]).unwrap_or(0) as u32
}

async fn generate(comm: &CommContext, prompt: &[u32]) -> Result<Vec<u32>> {
    let (next, previous) =
        ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    let (cache, mut replica) = (
        HostBuffer::from(prefill(comm.rank(), prompt)),
        HostBuffer::from(vec![0; prompt.len() * ENTRIES]),
    );
    let (arrival, departure) =
        (comm.irecv(&mut replica, previous, CACHE)?, comm.isend(&cache, next, CACHE)?);

    let decode = async {
        let mut tokens = Vec::new();
        while tokens.len() < NEW_TOKENS {
            // A slice's `read` does not wait for the send, which only reads too.
            let mut sums = HostBuffer::from(scores(
                cache.slice(..)?.read()?,
                tokens.last().copied().unwrap_or(0),
            ));
            comm.allreduce(&mut sums, ReduceOp::Sum)?;
            comm.stream().record()?.await?;
            tokens.push(best(sums.read()?));
        }
        Ok(tokens)
    };
    let (tokens, (), ()) =
        tokio::try_join!(decode, arrival.into_future(), departure.into_future())?;
    assert!(replica.read()? == prefill(previous, prompt));
    Ok(tokens)
}

fn generate_alone(shards: usize, prompt: &[u32]) -> Vec<u32> {
    let caches: Vec<_> = (0..shards).map(|shard| prefill(shard, prompt)).collect();
    let add = |sums: Vec<u32>, part: Vec<u32>| {
        sums.iter().zip(part).map(|(sum, score)| sum.wrapping_add(score)).collect()
    };
    let next = |&token: &u32| {
        caches.iter().map(|cache| scores(cache, token)).reduce(add).map(|sums| best(&sums))
    };
    std::iter::successors(Some(0), next).skip(1).take(NEW_TOKENS).collect()
}

/// Only rank 0 has `requests`. An empty prompt ends the loop.
async fn serve(comm: &CommContext, mut requests: mpsc::Receiver<Request>) -> Result<()> {
    loop {
        let (mut prompt, reply) = requests.recv().await.unzip();
        let prompt = prompt.get_or_insert_default();
        // This call blocks, and on the workers for as long as no request comes.
        tokio::task::block_in_place(|| comm.broadcast_vec(prompt, 0))?;
        if prompt.is_empty() {
            return Ok(());
        }
        let tokens = generate(comm, prompt).await?;
        reply.map(|reply| reply.send(tokens));
    }
}

async fn client(requests: mpsc::Sender<Request>, shards: usize) {
    for prompt in [vec![3, 1, 4], vec![1, 5, 9, 2, 6, 5, 3], vec![8]] {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let (reply, answer) = oneshot::channel();
        requests.send((prompt.clone(), reply)).await.expect("the server is running");
        let tokens = answer.await.expect("the server answers");
        assert_eq!(tokens, generate_alone(shards, &prompt));
        println!("{prompt:?} goes on with {tokens:?}, as in one process");
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let manager = CommContextManager::from_env()?;
    let comm =
        manager.create_with("server", ContextOptions::new(Place::Cpu).timeout(Duration::MAX))?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_time().build()?;
    let (sender, requests) = mpsc::channel(16);
    let client = Some(sender)
        .filter(|_| comm.rank() == 0)
        .map(|sender| runtime.spawn(client(sender, comm.size())));
    runtime.block_on(serve(&comm, requests))?;
    client.map(|client| runtime.block_on(client)).transpose()?;
    Ok(manager.remove("server")?)
}
