//! Finding out, across islands, who called what.

use super::{Agreement, Crossing};
use crate::backend::inquest::{self, MAX_INQUEST_BYTES};
use crate::link::{Head, Purpose, Transfer};
use crate::op::{Call, Request};
use crate::types::{Error, ErrorKind, Reader, Result, Writer};

impl Crossing<'_, '_> {
    /// Always fails, with the same `Mismatch` on every rank if nothing else goes wrong.
    #[cold]
    pub(super) fn hold_inquest<'r>(
        &mut self,
        requests: impl Iterator<Item = &'r Request<'r>>,
    ) -> Result<()> {
        let team = self.team;
        if self.agreement == Agreement::Missed {
            // The island is waiting in an exchange. This one tells it.
            self.session.turn_to(Call::INQUEST);
            let _ = self.session.exchange();
        }
        let own = inquest::share(team, self.session, self.call, requests)?;
        if !team.is_leader() {
            // The leader's failure ends this wait, and has the verdict.
            return self
                .session
                .exchange()
                .and(Err(Error::new(ErrorKind::Mismatch, "ranks disagree")));
        }
        if self.agreement == Agreement::None {
            // A head that no other can equal.
            self.agreement = Agreement::Island(Call { sequence: team.own as u64, ..Call::INQUEST });
            let swapped = self.swap(|_| &[], std::iter::repeat_with(|| &mut [][..]));
            swapped.or_else(|error| {
                if self.agreement == Agreement::Missed { Ok(()) } else { Err(error) }
            })?;
        }

        let own = Writer::default().list(own.iter(), |writer, bytes| writer.bytes(bytes)).0;
        let lengths = self.swap_asides(&(own.len() as u32).to_le_bytes(), |_| 4)?;
        let lengths: Vec<_> =
            lengths.iter().map(|bytes| Reader(bytes).small().unwrap_or(0)).collect();
        let garbled = || {
            Error::new(
                ErrorKind::Mismatch,
                "ranks disagree, and their accounts of it cannot be read",
            )
        };
        if lengths.iter().sum::<usize>() > MAX_INQUEST_BYTES {
            return Err(garbled());
        }
        let mut statements = vec![Vec::new(); team.size()];
        for (island, bytes) in
            team.islands.iter().zip(self.swap_asides(&own, |place| lengths[place])?)
        {
            let listed = Reader(&bytes).list(Reader::bytes);
            for (&member, statement) in island.members.iter().zip(listed.unwrap_or_default()) {
                statements[member] = statement.to_vec();
            }
        }
        Err(inquest::verdict(&team.ranks, &statements).unwrap_or_else(garbled))
    }

    /// Every leader's bytes, by island.
    fn swap_asides(&self, own: &[u8], len_from: impl Fn(usize) -> usize) -> Result<Vec<Vec<u8>>> {
        let team = self.team;
        let mut all: Vec<_> =
            (0..team.islands.len()).map(|place| vec![0; len_from(place)]).collect();
        all[team.own_island] = own.to_vec();
        let others =
            team.islands.iter().zip(&mut all).filter(|(island, _)| island.leader != team.own);
        let both_ways = |(island, into): (&crate::link::Island, _)| {
            [
                Transfer::to(island.leader, Head::default(), own),
                Transfer::from(island.leader, Head::default(), Vec::as_mut_slice(into)),
            ]
        };
        team.transfer(
            self.call,
            Purpose::Asides,
            &mut others.flat_map(both_ways).collect::<Vec<_>>(),
            false,
        )?;
        Ok(all)
    }
}
