//! The rendezvous over the host transports while a vendor library's context is being created.

use super::host::CollectiveState;
use crate::op::{Call, Collective, Counts, Data};
use crate::team::{Cursor, Team};
use crate::types::{ElementType, Error, Ranks, RemoteError, Result, decode, encode};

/// What a rank can share at a time. It fits in an inline message, so it needs no staging buffer.
const SHARED_BYTES: usize = 1024;

pub(super) struct SetupExchange {
    pub team: Team,
    state: CollectiveState,
}

impl SetupExchange {
    pub fn new(team: Team, cursor: Cursor) -> Self {
        Self { state: CollectiveState::new(&team, cursor), team }
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.state.run(
            &self.team,
            Call::CREATE,
            &Collective::Barrier,
            &Counts::default(),
            (None, &mut []),
        )
    }

    /// Allgathers the members' bytes. If any member has an error instead, all fail with it.
    pub fn share(&mut self, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let mut own = encode(&own.map_err(|error| RemoteError::verbatim(&error)));
        assert!(own.len() <= SHARED_BYTES);
        own.resize(SHARED_BYTES, 0);

        let mut all = vec![0; SHARED_BYTES * self.team.size()];
        let block = Data { element: ElementType::U8, count: SHARED_BYTES };
        let (allgather, memory) = (Collective::Allgather { block }, (Some(&own[..]), &mut all[..]));
        self.state.run(&self.team, Call::CREATE, &allgather, &Counts::default(), memory)?;
        let shared: Vec<Result<Vec<u8>, RemoteError>> =
            all.chunks(SHARED_BYTES).map(|bytes| decode(bytes).unwrap_or(Ok(Vec::new()))).collect();
        let failed =
            shared.iter().zip(self.team.ranks.iter()).filter(|(shared, _)| shared.is_err());
        let mut ranks: Vec<_> = failed.map(|(_, &rank)| rank).collect();
        ranks.sort_unstable();
        shared.into_iter().collect::<Result<_, _>>().map_err(|first| {
            let message = format!("on {}: {}", Ranks(&ranks), first.to_error());
            Error::blaming(first.kind, ranks, message)
        })
    }
}
