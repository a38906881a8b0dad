//! Talk over the host links while a vendor library's context is being created.

use super::host::Tools;
use crate::link::Team;
use crate::link::shm::Cursor;
use crate::op::{Call, Collective, Counts, Data};
use crate::types::{ElementType, Error, ErrorKind, Ranks, Reader, Result, Writer};

/// What each rank can tell the others at a time. It fits in a letter, so it takes no staging.
const SHARED_BYTES: usize = 1024;

pub(super) struct Meeting {
    pub team: Team,
    tools: Tools,
}

impl Meeting {
    pub fn new(team: Team, cursor: Cursor) -> Self {
        Self { tools: Tools::new(&team, cursor), team }
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.tools.run(
            &self.team,
            Call::CREATE,
            &Collective::Barrier,
            &Counts::default(),
            (None, &mut []),
        )
    }

    /// Gives every member each member's bytes. If any has an error instead, all fail with it.
    pub fn share(&mut self, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let (kind, mut body) = own.map_or_else(
            |error| (error.kind().code(), error.to_string().into()),
            |bytes| (0, bytes),
        );
        body.truncate(SHARED_BYTES - 8);
        let mut own = Writer::default().byte(kind).bytes(&body).0;
        own.resize(SHARED_BYTES, 0);

        let mut all = vec![0; SHARED_BYTES * self.team.size()];
        let block = Data { element: ElementType::U8, count: SHARED_BYTES };
        let (allgather, memory) = (Collective::Allgather { block }, (Some(&own[..]), &mut all[..]));
        self.tools.run(&self.team, Call::CREATE, &allgather, &Counts::default(), memory)?;
        let read = |mut reader: Reader<'_>| {
            Some((ErrorKind::from_code(reader.byte()?), reader.bytes()?.to_vec()))
        };
        let letters: Vec<_> =
            all.chunks(SHARED_BYTES).map(|bytes| read(Reader(bytes)).unwrap_or_default()).collect();

        let failed = letters
            .iter()
            .zip(self.team.ranks.iter())
            .filter_map(|((kind, text), &rank)| Some(((*kind)?, text, rank)));
        let failed: Vec<_> = failed.collect();
        let Some(&(kind, text, _)) = failed.first() else {
            return Ok(letters.into_iter().map(|(_, body)| body).collect());
        };
        let mut ranks: Vec<_> = failed.iter().map(|&(.., rank)| rank).collect();
        ranks.sort_unstable();
        let message = format!("on {}: {}", Ranks(&ranks), String::from_utf8_lossy(text));
        Err(Error::blaming(kind, ranks, message))
    }
}
