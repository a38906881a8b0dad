//! The mismatch report: who called what, once the ranks have disagreed.
//!
//! A signature has only digests of counts and of a group's list. So all ranks, which learn of the
//! mismatch from the same exchange, then share a *call record* that describes their call in full.

use std::collections::BTreeSet;

use crate::op::{Call, Label, OwnedRequest, Request, Signature};
use crate::types::{Error, ErrorKind, decode, digest, encode};

/// For all ranks' call records together. What does not fit is left out of the error message.
pub(crate) const MAX_CALL_RECORD_BYTES: usize = 32 << 20;

struct CallRecord {
    call: Call,
    /// Empty if the call has none.
    label: String,
    requests: Vec<OwnedRequest>,
    /// How many collectives the call has, of which `requests` are the first.
    total: usize,
}

/// Encodes this rank's call record, within its share of the size limit for this many `members`.
pub(crate) fn call_record<'r>(
    call: Call,
    requests: impl Iterator<Item = &'r Request<'r>>,
    members: usize,
) -> Vec<u8> {
    let (mut bytes, limit) = (0, MAX_CALL_RECORD_BYTES / members / 2);
    let fits = |request: &&Request<'_>| {
        bytes += 26 + 10 * (request.counts[0].len() + request.counts[1].len());
        bytes <= limit
    };
    let collectives: Vec<_> = requests.filter(|request| !request.op.is_message()).collect();
    let told = collectives.iter().copied().take_while(fits);
    let told: Vec<_> =
        told.map(|request| (Signature::Op(request.op).encode(), request.counts)).collect();
    let label = call.label().map(|label| label.to_string()).unwrap_or_default();
    let label = if label.len() <= limit / 2 { &label[..] } else { "" };
    encode(&(call.words(), label, told, collectives.len()))
}

impl CallRecord {
    fn read(bytes: &[u8]) -> Option<Self> {
        let (call, label, requests, total): (_, _, Vec<_>, _) = decode(bytes)?;
        let request = |(op, counts)| {
            Some(OwnedRequest { op: Signature::decode(op)?.op()?, counts, label: Label::NONE })
        };
        let requests = requests.into_iter().map(request).collect::<Option<_>>()?;
        Some(Self { call: Call::from_words(call), label, requests, total })
    }

    /// What must be equal on all ranks at this index in a group.
    fn entry(&self, place: usize) -> Option<Call> {
        self.requests.get(place).map(|request| Call::of(0, request.op).split_balance().0)
    }
}

/// The error for the members' call records, given in order. `None` if a record cannot be read.
pub(crate) fn mismatch_error(ranks: &[usize], records: &[Vec<u8>]) -> Option<Error> {
    let records: Vec<_> =
        records.iter().map(|bytes| CallRecord::read(bytes)).collect::<Option<_>>()?;
    let calls: Vec<_> =
        ranks.iter().copied().zip(records.iter().map(|record| record.call)).collect();
    let longest = records.iter().map(|record| record.requests.len()).max()?;
    if Call::joined(calls.iter().map(|(_, call)| *call)).is_some() {
        let unpaired = (0..longest).find_map(|place| unpaired_counts(ranks, &records, place));
        return Some(
            unpaired.unwrap_or_else(|| Call::mismatch(&calls, |index| calls[index].1.in_full())),
        );
    }

    let groups = records.iter().filter(|record| record.call.is_group());
    let differs = |&place: &usize| {
        groups
            .clone()
            .zip(groups.clone().skip(1))
            .any(|(one, next)| one.entry(place) != next.entry(place))
    };
    // Beyond the end of a record that is cut short, nothing can be compared.
    let cut_short = groups.clone().filter(|record| record.requests.len() < record.total);
    let compared = cut_short.map(|record| record.requests.len()).min();
    let found = (0..compared.unwrap_or(longest)).find(differs);
    let is_alike = |pair: &[CallRecord]| {
        let [one, next] = [0, 1].map(|index| {
            (pair[index].call.sequence, pair[index].call.signature[0] as u32, pair[index].total)
        });
        one == next && (0..longest).all(|place| pair[0].entry(place) == pair[1].entry(place))
    };
    let have_one_label = records.windows(2).all(|pair| pair[0].label == pair[1].label);
    if compared.is_none() && have_one_label && records.windows(2).all(is_alike) {
        let error = Call::mismatch(&calls, |index| calls[index].1.in_full());
        return Some(error.with_remark(Call::PLACEMENT_RULE));
    }
    let place = found.unwrap_or(0);
    let operation = |index: usize| {
        match (&records[index], records[index].requests.get(place)) {
            (CallRecord { call, total, .. }, _)
                if call.is_group() && found.is_none() && compared.is_some() =>
            {
                let (list, alike) =
                    (digest(call.split_balance().0.signature) & 0xff_ffff, compared.unwrap_or(0));
                format!("a group of {total} collectives (#{list:06x}), whose first {alike} agree")
            }
            (CallRecord { call, requests, .. }, _) if requests.is_empty() => call.operation(),
            // For example a skipped call, which runs as a barrier.
            (CallRecord { call, .. }, _) if call.op().is_none() && !call.is_group() => {
                call.operation()
            }
            (record, _) if !record.call.is_group() => record.requests[0].lend().to_string(),
            (_, Some(request)) => {
                format!("a group whose collective {} is {}", place + 1, request.lend())
            }
            (_, None) => format!("a group of only {place} collectives"),
        }
    };
    // The operation is shown only where the label does not tell two ranks' calls apart.
    let is_ambiguous = |own: &CallRecord| {
        let call = |record: &CallRecord| record.call.split_balance().0.signature;
        records.iter().any(|other| other.label == own.label && call(other) != call(own))
    };
    Some(Call::mismatch(&calls, |index| match &records[index] {
        record if record.label.is_empty() => operation(index),
        record if is_ambiguous(record) => format!("{}, in {}", record.label, operation(index)),
        record => record.label.clone(),
    }))
}

/// The error if the counts of the `alltoallv` at `place` do not pair up.
fn unpaired_counts(ranks: &[usize], records: &[CallRecord], place: usize) -> Option<Error> {
    const MOST_SHOWN: usize = 4;
    let request = |member: usize| records[member].requests.get(place);
    let counts = |from: usize, to: usize| {
        Some((*request(from)?.counts[0].get(to)?, *request(to)?.counts[1].get(from)?))
    };
    let pairs = (0..ranks.len()).flat_map(|from| (0..ranks.len()).map(move |to| (from, to)));
    let mut open: Vec<_> = pairs
        .filter(|&(from, to)| counts(from, to).is_some_and(|(sent, expected)| sent != expected))
        .collect();

    let mut message = "ranks disagree on the counts".to_owned();
    for &(from, to) in open.iter().take(MOST_SHOWN) {
        let ((sent, expected), from, to) = (counts(from, to)?, ranks[from], ranks[to]);
        message += &format!("\n  rank {from} sends {sent} to rank {to}, which expects {expected}");
    }
    // Blames few ranks without which the rest agree: greedily, the rank in the most unequal pairs.
    let mut culprits = BTreeSet::new();
    while !open.is_empty() {
        let mut conflicts = vec![0; ranks.len()];
        open.iter().flat_map(|&(from, to)| [from, to]).for_each(|member| conflicts[member] += 1);
        let worst = (0..ranks.len()).max_by_key(|&member| (conflicts[member], ranks[member]))?;
        open.retain(|&(from, to)| from != worst && to != worst);
        culprits.insert(worst);
    }
    for &member in culprits.iter().take(MOST_SHOWN) {
        message += &format!("\n  rank {}: {}", ranks[member], request(member)?.lend());
    }
    let culprits: Vec<_> = culprits.into_iter().map(|member| ranks[member]).collect();
    (!culprits.is_empty()).then(|| Error::blaming(ErrorKind::Mismatch, culprits, message))
}

#[test]
fn no_call_record_makes_the_comparison_panic() {
    let element = crate::types::ElementType::F32;
    let op = crate::op::Op::Collective(crate::op::Collective::Alltoallv { element, balance: 1 });
    let request = Request { counts: [&[1, 2], &[1, 3]], ..Request::of(op) };
    let list = Signature::Group { list: 7, balance: 2 };
    let samples = [
        call_record(Call::of(4, op), [request].iter(), 2),
        call_record(Call::new(4, list).labelled(Label::new("step")), [request; 2].iter(), 2),
    ];
    let judge = |bytes: &[u8]| {
        samples
            .iter()
            .all(|other| mismatch_error(&[0, 1], &[other.clone(), bytes.to_vec()]).is_some())
    };
    assert!(crate::types::fuzz(&samples, judge) > 5000);
}

#[test]
fn groups_that_differ_beyond_their_records_get_different_lines() {
    let op = crate::op::Op::Collective(crate::op::Collective::Barrier);
    let requests = [Request::of(op); 30];
    let group = |list| Call::new(4, Signature::Group { list, balance: 0 });
    let records = [7, 8].map(|list| call_record(group(list), requests.iter(), 60_000));
    let message = mismatch_error(&[0, 1], &records).unwrap().to_string();
    let sides: Vec<_> =
        message.lines().skip(1).map(|line| line.split_once(':').unwrap().1).collect();
    assert!(sides[0] != sides[1] && sides[0].ends_with("whose first 10 agree"), "{message}");
}
