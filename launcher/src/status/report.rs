//! One job's status, as text and as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use leancomm::__launcher::{ContextSnapshot, JobSnapshot, OpenCall, ProcessState, RankSnapshot};
use serde_json::{Value, json};

use crate::text::list;

pub struct Report<'a> {
    job: &'a JobSnapshot,
    /// The ranks of which nothing could be read.
    unreached: Vec<usize>,
    /// The ranks that wait for nobody, and those of them that others wait for.
    idle: Vec<usize>,
    culprits: Vec<usize>,
}

fn open_calls(rank: &RankSnapshot) -> impl Iterator<Item = (&ContextSnapshot, &OpenCall)> {
    rank.contexts.iter().filter_map(|context| Some((context, context.open.as_ref()?)))
}

/// What a rank that is stopped or has exited was waiting for no longer counts.
fn is_waiting(rank: &RankSnapshot) -> bool {
    matches!(rank.state, ProcessState::Running | ProcessState::Starting)
        && open_calls(rank).next().is_some()
}

fn ascending(ranks: &[usize]) -> Vec<usize> {
    BTreeSet::from_iter(ranks).into_iter().copied().collect()
}

impl<'a> Report<'a> {
    pub fn new(job: &'a JobSnapshot) -> Self {
        let is_found =
            |rank: &usize| job.ranks.binary_search_by_key(rank, |found| found.rank).is_ok();
        let size = job.id_and_size.map_or(0, |(_, size)| size);
        let unreached: Vec<_> = (0..size).filter(|rank| !is_found(rank)).collect();
        let (waiting, idle): (Vec<_>, Vec<_>) = job.ranks.iter().partition(|rank| is_waiting(rank));
        let idle: Vec<_> = idle.iter().map(|rank| rank.rank).collect();
        let stalled = waiting.into_iter().flat_map(open_calls).filter(|(_, open)| !open.is_moving);
        let awaited: BTreeSet<_> = stalled.flat_map(|(_, open)| open.awaited.clone()).collect();
        let is_an_end =
            |rank: &usize| !is_found(rank) && job.is_complete || idle.binary_search(rank).is_ok();
        let culprits = awaited.into_iter().filter(is_an_end).collect();
        Self { job, unreached, idle, culprits }
    }

    pub fn text(&self) -> String {
        let Some((id, size)) = self.job.id_and_size else {
            let ranks: Vec<_> = self.job.ranks.iter().map(|rank| rank.rank).collect();
            return format!(
                "starting, and waiting for the other ranks to start: {}\n",
                list(&ranks)
            );
        };
        let (mut open, mut failures, mut idle) =
            (Rows::default(), Rows::default(), Rows::default());
        for rank in &self.job.ranks {
            for (context, call) in open_calls(rank).filter(|_| is_waiting(rank)) {
                let whom = match (&call.awaited[..], call.is_moving) {
                    (_, true) => "its bytes are moving".to_owned(),
                    ([], false) => "waits for no rank in particular".to_owned(),
                    (ranks, false) => format!("waits for {}", list(&ascending(ranks))),
                };
                open.add(
                    rank,
                    format!("context {:?}, {}: {whom}", context.key, call.call),
                    Some(call.age),
                );
            }
            for context in &rank.contexts {
                if let Some(failure) = &context.failure {
                    failures.add(rank, format!("context {:?}: {failure}", context.key), None);
                }
            }
            if !is_waiting(rank) {
                idle.add(rank, idle_text(rank), None);
            }
        }
        let mut text = format!("job {id:016x}: {size} rank{}\n", if size == 1 { "" } else { "s" });
        text += &open.section("Open operations");
        text += &failures.section("Failed contexts");
        text += &idle.section("Waiting for nobody");
        if !self.unreached.is_empty() {
            let ranks = list(&self.unreached);
            text += &match self.job.is_complete {
                true => format!("\nNot reached, and so exited, stopped or cut off: {ranks}\n"),
                false => format!("\nNot asked: {ranks}. Run `leancomm status` on their hosts.\n"),
            };
        }
        let is_stalled = |rank| {
            is_waiting(rank)
                && open_calls(rank).all(|(_, open)| !open.is_moving && !open.awaited.is_empty())
        };
        if !self.culprits.is_empty() {
            text += &format!("\nThe others wait for {}.\n", list(&self.culprits));
        } else if self.unreached.is_empty() && self.job.ranks.iter().all(is_stalled) {
            text += "\nAll ranks are waiting for each other.\n";
        }
        text
    }

    pub fn json(&self) -> Value {
        let context = |context: &ContextSnapshot| {
            let open = context.open.as_ref().map(|open| {
                json!({
                    "call": open.call,
                    "age_s": open.age.as_secs_f64(),
                    "waits_for": ascending(&open.awaited),
                    "is_moving": open.is_moving,
                })
            });
            json!({"key": context.key, "last_call": context.last_call, "open": open, "failure": context.failure})
        };
        let rank = |rank: &RankSnapshot| {
            let contexts: Vec<_> = rank.contexts.iter().map(context).collect();
            json!({"rank": rank.rank, "pid": rank.pid, "state": rank.state, "contexts": contexts})
        };
        json!({
            "id": self.job.id_and_size.map(|(id, _)| format!("{id:016x}")),
            "world_size": self.job.id_and_size.map(|(_, size)| size),
            "ranks": self.job.ranks.iter().map(rank).collect::<Vec<_>>(),
            "unreached": self.unreached,
            "waiting_for_nobody": self.idle,
            "culprits": self.culprits,
        })
    }
}

fn idle_text(rank: &RankSnapshot) -> String {
    let state = match rank.state {
        ProcessState::Starting => "starting",
        ProcessState::Running => "running",
        ProcessState::Stopped => "stopped",
        ProcessState::Exited => "exited",
    };
    match rank.contexts.iter().find_map(|context| Some((&context.key, context.last_call.as_ref()?)))
    {
        Some((key, call)) => format!("{state}; its last call was in context {key:?}, {call}"),
        None => format!("{state}; it has made no call"),
    }
}

/// Ranks of which the same is said share a line.
#[derive(Default)]
struct Rows<'a>(BTreeMap<String, Vec<(&'a RankSnapshot, Option<Duration>)>>);

impl<'a> Rows<'a> {
    fn add(&mut self, rank: &'a RankSnapshot, text: String, age: Option<Duration>) {
        self.0.entry(text).or_default().push((rank, age));
    }

    fn section(&self, title: &str) -> String {
        let mut rows: Vec<_> = self.0.iter().collect();
        rows.sort_by_key(|(_, ranks)| ranks[0].0.rank);
        let line = |(text, ranks): (&String, &Vec<(&RankSnapshot, Option<Duration>)>)| {
            let mut who = list(&ranks.iter().map(|(rank, _)| rank.rank).collect::<Vec<_>>());
            if let [(only, _)] = ranks[..] {
                who += &format!(" (pid {})", only.pid);
            }
            let ages = ranks.iter().filter_map(|(_, age)| Some(age.as_ref()?.as_secs_f64()));
            let [least, most] = [f64::min, f64::max]
                .map(|pick| ages.clone().reduce(pick).map(|age| format!("{age:.1}")));
            let age = match least.zip(most) {
                Some((least, most)) if least == most => format!(", for {most} s"),
                Some((least, most)) => format!(", for {least} to {most} s"),
                None => String::new(),
            };
            format!("  {who}{age}: {}\n", text.replace('\n', "\n  "))
        };
        let lines: String = rows.into_iter().map(line).collect();
        if lines.is_empty() { lines } else { format!("\n{title}:\n{lines}") }
    }
}
